"""Each rule fires where it should, keeps the results when it does, and leaves other graphs alone."""

import importlib
import pkgutil

import pytest

import cases.decoder_rules
import cases.quantized_rules
import cases.score_rules
import cases.slice_rules
import cases.speed_rules  # noqa: F401
import mconv.passes.rules
from cases.rules import CASES
from helpers.graphs import build_graph, op_types, run_graph
from helpers.runtimes import as_arrays, assert_close
from mconv.converters import registry
from mconv.converters.profile import Findings, Profile
from mconv.ir.printer import format_graph
from mconv.passes import pass_lists
from mconv.passes.driver import Pass, RuleFamily, RuleSet, run_passes
from mconv.passes.patterns import Rule

FIRING = [case for case in CASES if case.result]
DECLINING = [case for case in CASES if not case.result]
TARGETS = tuple(registry.TARGETS.values())


def name_of(case):
    return f"{case.rule.name}: {case.name}"


def alone(rule):
    return [Pass(rule.name, RuleSet([rule]))]


def rule_sets(targets=TARGETS):
    lists = [each for each in vars(pass_lists).values() if isinstance(each, tuple)]
    lists += [pkgutil.resolve_name(each.passes)(Profile(each.key), Findings()) for each in targets]
    runs = [each.run for passes in lists for each in passes if isinstance(each, Pass)]
    return [run for run in runs if isinstance(run, RuleSet)]


def listed_rules(targets=TARGETS):
    return {rule for each in rule_sets(targets) for rule in each.rules()}


def demands(pattern, needed, depth):
    """Whether every match has one of the needed ops, at most `depth` steps before its root."""
    if hasattr(pattern, "first"):
        return demands(pattern.first, needed, depth) and demands(pattern.second, needed, depth)
    if hasattr(pattern, "inner"):
        return bool(pattern.producers) and demands(pattern.inner, needed, depth)
    if not hasattr(pattern, "op"):
        return False
    return issubclass(pattern.op, needed) or (depth and any(demands(x, needed, depth - 1) for x in pattern.inputs))


def test_a_family_is_imported_wherever_one_of_its_rules_may_fit():
    families = [entry for each in rule_sets() for entry in each.entries if isinstance(entry, RuleFamily)]
    rules = [(rule, family.ops) for family in families for rule in pkgutil.resolve_name(family.name)]
    assert [rule.name for rule, needed in rules if not demands(rule.pattern, needed, 1)] == []


def defined_rules():
    packages = [mconv.passes.rules]
    packages += [importlib.import_module(each.passes.partition(":")[0]) for each in registry.TARGETS.values()]
    modules = list(packages)
    for package in packages:
        found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        modules += [importlib.import_module(each.name) for each in found]
    return {item for module in modules for item in vars(module).values() if isinstance(item, Rule)}


@pytest.mark.parametrize("case", FIRING, ids=name_of)
def test_a_rule_fires_and_keeps_the_results(case, tmp_path):
    arrays = as_arrays(case.inputs)
    original, graph = build_graph(case.build, *arrays), build_graph(case.build, *arrays)
    assert run_passes(graph, alone(case.rule))[case.rule.name] > 0
    assert op_types(graph) == case.result
    wanted = run_graph(original, arrays, tmp_path / "original.onnx")
    for got, want in zip(run_graph(graph, arrays, tmp_path / "rewritten.onnx"), wanted, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        assert_close(got, want)


@pytest.mark.parametrize("case", DECLINING, ids=name_of)
def test_a_rule_declines(case):
    graph = build_graph(case.build, *case.inputs)
    assert any(isinstance(node, case.rule.pattern.producers) for node in graph.nodes), "the rule is never tried"
    before = format_graph(graph)
    assert not run_passes(graph, alone(case.rule))
    assert format_graph(graph) == before


def test_every_rule_is_listed_and_has_both_kinds_of_case():
    assert listed_rules() == defined_rules()
    assert listed_rules() == {case.rule for case in FIRING}
    assert listed_rules() == {case.rule for case in DECLINING}
    assert len({rule.name for rule in listed_rules()}) == len(listed_rules())


def test_no_shared_rule_is_hidden_by_an_earlier_one():
    fired = set()
    for case in FIRING:
        fired.update(run_passes(build_graph(case.build, *case.inputs), pass_lists.BEFORE_INT8))
    assert fired == {rule.name for rule in listed_rules(targets=())}

"""The interface of release 0.1, spelled out. Later releases may add to it, and may neither remove nor change.

Do not edit the tables to make a test pass: a failure here is a break for someone's script.
"""

import dataclasses
import inspect
import subprocess
from pathlib import Path

import click
import pytest

import mconv
import mconv.testing
from helpers.commands import json_of, mconv_command
from mconv.cli.arguments import group

SELECTING = "input_shapes=None input_tensors=() output_tensors=() weights=None"
WRITING = "precision='keep' opset=None check=True"
RESOLVING = "models=None bind=()"
# Those after the * are keywords only. "..." is any default.
FUNCTIONS = {
    "batch": f"sources * to out options=None {WRITING} jobs=None scheduler=None force=False junit=None plugins=() "
    "progress=...",
    "check": f"first second=None * {SELECTING} progress=...",
    "convert": f"source target=None * to=None {SELECTING} {WRITING} calibrate=None keep_float=() progress=...",
    "convert_pipeline": f"source * to out {RESOLVING} skip_missing=False {WRITING} jobs=None plugins=() progress=...",
    "export_pipeline": f"source target * {RESOLVING}",
    "fuse_pipeline": f"source target * group=None wires=() {RESOLVING} input_shapes=None {WRITING} progress=...",
    "inspect": f"source * {SELECTING} snippet=None",
    "inspect_pipeline": f"source * {RESOLVING}",
    "ncnn_layer": "name params=None weights=None",
    "synth": "source target * input_shapes=None seed=0",
    "MconvError": "message hint='' obstacles=()",
    "ModelError": "message hint='' obstacles=()",
    "UsageError": "message hint='' obstacles=()",
    "NotEquivalentError": "message hint conversion",
}
RESULTS = {
    "Batch": "status models files=... notes=...",
    "BatchItem": "name source status message='' files=... inputs=... outputs=... notes=... seconds=0 "
    "is_unchanged=False",
    "Check": "verdict reason='' outputs=... input_shapes=... samples=0 first_difference=None warnings=...",
    "Conversion": "status files inputs outputs states=0 notes=... check=None",
    "FirstDifference": "kind source_layers target_layers source_tensor target_tensor error error_before paired_by",
    "GroupSummary": "name numbers stages",
    "Inspection": "format inputs outputs layers weight_count weight_bytes obstacles=... notes=... flops=None "
    "flops_shapes=... snippet=None",
    "LayerSummary": "number name type outputs=...",
    "Obstacle": "place reason",
    "OutputCheck": "name verdict measure error limit detail='' cosine=None ranking=None",
    "PipelineInspection": "numbers assets groups stages models repeats missing_models missing_assets notes "
    "format='pipeline'",
    "Port": "name shape dtype",
    "Ranking": "k top_1 top_k",
    "StageSummary": "name model file asset group inputs outputs split_is_guess lacking",
}
LAYER_METHODS = {
    "apply": "self op",
    "concat": "self parts axis",
    "constant": "self values",
    "gather": "self x indices axis",
    "matmul": "self left right",
    "reduce": "self kind x axes",
    "reshape": "self x shape",
    "shape": "self x",
    "slice": "self x axis start=None stop=None step=1",
    "transpose": "self x perm",
}
CHECK_OPTIONS = {
    "inputs": None, "seed": 0, "samples": None, "tolerance": None, "min_cosine": None, "top_k": 5, "timeout": None,
    "mean": None, "scale": None, "reverse_channels": False, "report": None, "junit": None, "save_reference": None,
}  # fmt: skip

# A flag with = takes a value, one with =* may be repeated, and one with =! is required.
SELECTING_FLAGS = "--input-shape=* --input-tensor=* --output-tensor=* --weights="
WRITING_FLAGS = "--precision= --opset= --check --no-check"
CHECKING_FLAGS = (
    "--input=* --samples= --seed= --tolerance= --min-cosine= --top-k= --timeout= --mean=* --scale=* "
    "--reverse-channels --report= --junit= --save-reference="
)
CONVERTING_FLAGS = f"{SELECTING_FLAGS} {WRITING_FLAGS} --calibrate=* --keep-float=* {CHECKING_FLAGS}"
RESOLVING_FLAGS = "--models= --bind=*"
MANY_FLAGS = f"--to=! --out=! --jobs= {WRITING_FLAGS}"
ROUTES = ("ir2ncnn", "ir2onnx", "ncnn2ir", "ncnn2onnx", "onnx2ir", "onnx2ncnn")
COMMANDS = {
    "convert": ("SOURCE TARGET", CONVERTING_FLAGS),
    **dict.fromkeys(ROUTES, ("SOURCE [TARGET]", CONVERTING_FLAGS)),
    "check": ("FIRST [SECOND]", f"{SELECTING_FLAGS} {CHECKING_FLAGS}"),
    "inspect": ("SOURCE", f"{SELECTING_FLAGS} --layers --snippet= {RESOLVING_FLAGS}"),
    "synth": ("SOURCE TARGET", "--input-shape=* --seed="),
    "batch": ("SOURCES...", f"{MANY_FLAGS} --options= --junit= --scheduler= --force"),
    "pipeline export": ("SOURCE TARGET", RESOLVING_FLAGS),
    "pipeline convert": ("SOURCE", f"{RESOLVING_FLAGS} {MANY_FLAGS} --skip-missing"),
    "pipeline fuse": (
        "SOURCE TARGET",
        f"--group= --wire=* {RESOLVING_FLAGS} --input-shape=* {WRITING_FLAGS} {CHECKING_FLAGS}",
    ),
}
CHOICES = {"--precision": "keep fp32 fp16 int8", "--to": "ir ncnn onnx", "--snippet": "python cpp"}
# The result class of each key that holds objects.
NESTED = {
    "Batch": {"models": "BatchItem"},
    "BatchItem": {"inputs": "Port", "outputs": "Port"},
    "Check": {"outputs": "OutputCheck", "first_difference": "FirstDifference"},
    "Conversion": {"inputs": "Port", "outputs": "Port", "check": "Check"},
    "Inspection": {"inputs": "Port", "outputs": "Port", "layers": "LayerSummary"},
    "LayerSummary": {"outputs": "Port"},
    "OutputCheck": {"ranking": "Ranking"},
    "PipelineInspection": {"groups": "GroupSummary", "stages": "StageSummary"},
}


def assert_accepts(function, released):
    """Every call that the released signature took is still taken, with the same meaning."""
    parameters = inspect.signature(function).parameters
    positional, _, keywords = (part.split() for part in released.partition("*"))
    defaults = {name: default for name, _, default in (item.partition("=") for item in positional + keywords)}
    by_position = [name for name, item in parameters.items() if item.kind is item.POSITIONAL_OR_KEYWORD]
    assert by_position[: len(positional)] == list(defaults)[: len(positional)]
    for name, default in defaults.items():
        now = parameters[name].default
        if default == "...":
            assert now is not inspect.Parameter.empty, name
        elif default:
            assert repr(now) == default, name
    for name, item in parameters.items():
        if name not in defaults and item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD):
            assert item.default is not item.empty, f"the new argument {name} needs a default"


def assert_has_keys(report, result):
    assert {item.partition("=")[0] for item in RESULTS[result].split()} <= report.keys()
    for key, inner in NESTED.get(result, {}).items():
        for item in report[key] if isinstance(report[key], list) else [report[key]]:
            if item is not None:
                assert_has_keys(item, inner)


def write_net(path, *layers):
    Path(path).parent.mkdir(exist_ok=True)
    lines = ["7767517", f"{len(layers) + 1} {len(layers) + 1}", "Input x 0 1 x 0=12", *layers, ""]
    Path(path).write_text("\n".join(lines))
    Path(path).with_suffix(".bin").touch()


@pytest.fixture
def models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_net("models/abs.param", "AbsVal op 1 1 x y")
    write_net("tanh.param", "TanH op 1 1 x y")
    write_net("unknown.param", "NoSuchLayer op 1 1 x y")
    Path("pipeline.txt").write_text("7 a.bin\n1\nmodels/abs.param x y\n")


def test_public_names():
    assert {*FUNCTIONS, *RESULTS, "CustomLayer"} <= set(mconv.__all__)
    assert "assert_equivalent" in mconv.testing.__all__
    assert_accepts(mconv.testing.assert_equivalent, "first second")


@pytest.mark.parametrize("name", FUNCTIONS)
def test_arguments(name):
    assert_accepts(getattr(mconv, name), FUNCTIONS[name])


@pytest.mark.parametrize("name", RESULTS)
def test_fields(name):
    assert dataclasses.is_dataclass(getattr(mconv, name))
    assert_accepts(getattr(mconv, name), RESULTS[name])


@pytest.mark.parametrize("name", LAYER_METHODS)
def test_methods_of_a_custom_layer(name):
    assert_accepts(getattr(mconv.CustomLayer, name), LAYER_METHODS[name])


@pytest.mark.usefixtures("models")
def test_attributes_of_a_custom_layer():
    seen = []

    @mconv.ncnn_layer("ReleasedGain", params={0: 1.0}, weights=lambda params: [((12,), False)])
    def gain(layer, x):
        seen.append((type(layer), layer.params, [layer.shape(weight) for weight in layer.weights]))
        return layer.apply("Mul", x, layer.weights[0])

    write_net("gain.param", "ReleasedGain op 1 1 x y 0=2.5")
    Path("gain.bin").write_bytes(bytes(48))
    mconv.convert("gain.param", "gain.onnx", check=False)
    assert seen[0] == (mconv.CustomLayer, {0: 2.5}, [(12,)])


def test_errors():
    error = mconv.ModelError("what", "way out", [mconv.Obstacle("where", "why")])
    assert (error.message, error.hint, error.obstacles) == ("what", "way out", (mconv.Obstacle("where", "why"),))
    conversion = mconv.Conversion("different", [], [], [])
    assert mconv.NotEquivalentError("what", "way out", conversion).conversion is conversion
    for error_type, code in ((mconv.NotEquivalentError, 1), (mconv.UsageError, 2), (mconv.ModelError, 3)):
        assert issubclass(error_type, mconv.MconvError) and error_type.exit_code == code


@pytest.mark.usefixtures("models")
def test_options_of_a_check():
    source = "models/abs.param"
    assert mconv.convert(source, "a.param", **CHECK_OPTIONS).status == "ok"
    assert mconv.fuse_pipeline("pipeline.txt", "b.param", **CHECK_OPTIONS).status == "ok"
    assert mconv.check(source, "a.param", **CHECK_OPTIONS).verdict == "equivalent"
    assert mconv.testing.assert_equivalent(source, "b.param", **CHECK_OPTIONS).verdict == "equivalent"


@pytest.mark.parametrize("name", COMMANDS)
def test_arguments_and_flags_of_a_command(name):
    arguments, flags = COMMANDS[name]
    command = group
    for word in name.split():
        command = command.commands[word]
    usage = mconv_command(f"{name} --help").stdout.split("\n")[0].split("[OPTIONS]")[1].split()
    assert usage[: len(arguments.split())] == arguments.split()
    assert all(later.startswith("[") for later in usage[len(arguments.split()) :])
    options = {
        flag: option
        for option in command.params
        if isinstance(option, click.Option)
        for flag in option.opts + option.secondary_opts
    }
    required = set()
    for released in f"{flags} --plugin=* --json".split():
        flag, takes_value, mark = released.partition("=")
        option = options[flag]
        assert option.is_flag == (not takes_value), flag
        assert option.multiple or mark != "*", flag
        if isinstance(option.type, click.Choice):
            assert set(CHOICES[flag].split()) <= set(option.type.choices)
        if mark == "!":
            required.add(flag)
    assert {flag for flag, option in options.items() if option.required} <= required


@pytest.mark.parametrize("flag", ["--version", "--help", "-h"])
def test_flags_of_the_program(flag):
    assert mconv_command(flag).exit_code == 0


@pytest.mark.usefixtures("models")
@pytest.mark.parametrize(
    ("line", "exit_code", "status", "result"),
    [
        ("convert models/abs.param out.param", 0, "ok", "Conversion"),
        ("synth tanh.param out.param", 0, "ok", "Conversion"),
        ("check models/abs.param models/abs.param", 0, "ok", "Check"),
        ("check models/abs.param tanh.param", 1, "different", "Check"),
        ("inspect tanh.param", 0, "ok", "Inspection"),
        ("batch models --to ncnn --out out --no-check", 0, "ok", "Batch"),
        ("inspect pipeline.txt", 0, "ok", "PipelineInspection"),
        ("pipeline export pipeline.txt out.json", 0, "ok", "PipelineInspection"),
        ("pipeline convert pipeline.txt --to ncnn --out out --no-check", 0, "ok", "Batch"),
        ("pipeline fuse pipeline.txt out.param --no-check", 0, "ok", "Conversion"),
        ("check unknown.param tanh.param", 4, "undecided", "Check"),
    ],
)
def test_json_and_exit_code_of_a_command(line, exit_code, status, result):
    report = json_of(line, exit_code)
    assert report["status"] == status
    assert_has_keys(report, result)
    if line.startswith("pipeline export"):
        assert report["files"] == ["out.json"]


@pytest.mark.usefixtures("models")
def test_json_and_exit_code_of_a_refusal():
    usage, refusal = json_of("convert tanh.param out.txt", 2), json_of("convert unknown.param out.onnx", 3)
    for report in (usage, refusal):
        assert report["status"] == "error" and {"error", "hint", "obstacles"} <= report.keys()
    assert_has_keys(refusal["obstacles"][0], "Obstacle")


def make(*arguments):
    """The commands that make would run."""
    Path("Makefile").write_text(f"include {mconv_command('rules').stdout}\nready:\n\tprepare\n")
    return subprocess.run(
        ["make", "--no-print-directory", "--dry-run", *arguments], capture_output=True, text=True, check=True
    ).stdout


@pytest.mark.usefixtures("models")
@pytest.mark.posix
def test_make_targets_and_variables():
    commands = make("convert")
    assert "mconv convert 'models/abs.param' 'build/abs.onnx'" in commands and "= 4" not in commands
    Path("models").rename("nets")
    commands = make(
        "check", "SRC=nets", "OUT=made", "TO=ir", "MCONV=my-mconv", "MCONV_NEEDS=ready", "ACCEPT_UNDECIDED=1",
        "CONVERT_FLAGS=--no-check", "CHECK_FLAGS=--seed=3",
    )  # fmt: skip
    assert commands.startswith("prepare\n")
    assert "my-mconv convert 'nets/abs.param' 'made/abs.xml' --no-check || test $? = 4" in commands
    assert "my-mconv check 'nets/abs.param' 'made/abs.xml' --seed=3 || test $? = 4" in commands

"""Random tree ensembles, linear models and support vector machines, with every setting that changes their scores."""

from collections import defaultdict
from functools import partial

import numpy as np
from onnx import numpy_helper

import mconv
from helpers.onnx_cases import node, source_results, write_nodes
from mconv.checker.runtimes.runner import open_runner
from mconv.checker.specs import ModelFile
from mconv.converters.registry import BY_SUFFIX

FEATURES = 4
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]
TRANSFORMS = ["NONE", "SOFTMAX", "LOGISTIC", "SOFTMAX_ZERO", "PROBIT"]
AGGREGATES = ["AVERAGE", "SUM", "MIN", "MAX"]
ml = partial(node, domain="ai.onnx.ml")


def tensor(values, dtype="float32"):
    return numpy_helper.from_array(np.array(values, dtype))


def _one_of(rng, *options):
    return options[rng.integers(len(options))]


def _numbers(rng, count, low=-1.0):
    return rng.uniform(low, 1, count).astype("float32")


def _labels(rng, count, kind):
    if rng.random() < 0.3:
        return {"classlabels_strings": list("dacb"[:count])}
    return {f"classlabels_{kind}": _one_of(rng, [0, 1, 2, 3], [7, -3, 5, 1])[:count]}


def _listed_trees(rng, prefix, count):
    """Each leaf votes for all targets, for that of its tree, for one, or for any number of them, none too."""
    attrs, trees = defaultdict(list), int(rng.integers(1, 5))
    low, modes = _one_of(rng, -1, 0), _one_of(rng, MODES, MODES[:1], MODES[1:2])
    tracks_missing = _one_of(rng, 0, 1, 1)
    targets = _one_of(rng, range(count), range(count), [0], [count - 1])
    voting = _one_of(
        rng,
        lambda tree: targets,
        lambda tree: [targets[tree % len(targets)]],
        lambda tree: [_one_of(rng, *targets)],
        lambda tree: rng.choice(targets, rng.integers(3)).tolist(),
    )

    def add(group, **row):
        for key, value in row.items():
            attrs[f"{group}_{key}"].append(np.asarray(value).item())

    for tree in range(trees):
        depths = [0]  # it grows while it is walked
        for number, depth in enumerate(depths):
            is_leaf = depth == 3 or rng.random() < 0.2
            add(
                "nodes", treeids=tree, nodeids=number, featureids=rng.integers(FEATURES),
                values=rng.integers(-2, 3) / 2, missing_value_tracks_true=rng.integers(2) * tracks_missing,
                modes="LEAF" if is_leaf else rng.choice(modes),
                truenodeids=0 if is_leaf else len(depths), falsenodeids=0 if is_leaf else len(depths) + 1,
            )  # fmt: skip
            if not is_leaf:
                depths += [depth + 1] * 2
                continue
            for target in voting(tree) or targets[: not attrs[f"{prefix}_ids"]]:
                add(prefix, treeids=tree, nodeids=number, ids=target, weights=rng.uniform(low, 1) / trees)
    has_one_score = (prefix, count, len(targets)) == ("class", 2, 1)
    if size := _one_of(rng, 0, count, 1 if has_one_score else count):
        attrs["base_values"] = _numbers(rng, size) / 2
    return attrs


def tree_regressor(rng, transform):
    count = int(rng.integers(1, 4))
    attrs = _listed_trees(rng, "target", count) | {"aggregate_function": _one_of(rng, *AGGREGATES)}
    return ml("TreeEnsembleRegressor", "x", n_targets=count, post_transform=transform, **attrs)


def tree_classifier(rng, transform):
    count = _one_of(rng, 2, 2, 2, 3, 4)
    attrs = _listed_trees(rng, "class", count) | _labels(rng, count, "int64s")
    return ml("TreeEnsembleClassifier", "x", "label y", post_transform=transform, **attrs)


def tree_ensemble(rng, transform):
    """Trees of three tests and four leaves."""
    count, trees = int(rng.integers(1, 4)), int(rng.integers(1, 4))
    modes, first = rng.integers(7, size=3 * trees), np.arange(trees)[:, None]
    sets = [[*rng.choice([-1, 0, 1, 2, 31], rng.integers(1, 4), replace=False), np.nan] for mode in modes if mode == 6]
    return ml(
        "TreeEnsemble", "x", n_targets=count, tree_roots=3 * first, nodes_modes=tensor(modes, "uint8"),
        nodes_featureids=rng.integers(FEATURES, size=3 * trees),
        nodes_splits=tensor(rng.integers(-2, 3, 3 * trees) / 2),
        nodes_truenodeids=first * [3, 4, 4] + [1, 0, 2], nodes_falsenodeids=first * [3, 4, 4] + [2, 1, 3],
        nodes_trueleafs=[0, 1, 1] * trees, nodes_falseleafs=[0, 1, 1] * trees,
        nodes_missing_value_tracks_true=rng.integers(2, size=3 * trees),
        leaf_targetids=rng.integers(count, size=4 * trees), leaf_weights=tensor(_numbers(rng, 4 * trees) / trees),
        aggregate_function=int(rng.integers(4)), post_transform=TRANSFORMS.index(transform),
        **({"membership_values": tensor(np.concatenate(sets))} if sets else {}),
    )  # fmt: skip


def linear_regressor(rng, transform):
    count = int(rng.integers(1, 4))
    bias = _one_of(rng, {}, *({"intercepts": _numbers(rng, size)} for size in (1, count, count)))
    weights = _numbers(rng, count * FEATURES) / 4
    return ml("LinearRegressor", "x", targets=count, coefficients=weights, post_transform=transform, **bias)


def linear_classifier(rng, transform):
    count, rows = _one_of(rng, (2, 1), (2, 1), (2, 2), (3, 3))
    return ml(
        "LinearClassifier", "x", "label y", coefficients=_numbers(rng, rows * FEATURES) / 4, post_transform=transform,
        intercepts=_numbers(rng, rows), multi_class=int(rng.integers(2)), **_labels(rng, count, "ints"),
    )  # fmt: skip


def _kernel(rng, vectors):
    kind = _one_of(rng, "LINEAR", "POLY", "RBF", "SIGMOID")
    attrs = {"kernel_type": kind, "kernel_params": [0.3, rng.uniform(-1, 1), float(rng.integers(1, 4))]}
    return attrs | ({"support_vectors": _numbers(rng, vectors * FEATURES)} if vectors else {})


def svm_regressor(rng, transform):
    vectors = _one_of(rng, 0, 3, 5)
    return ml(
        "SVMRegressor", "x", n_supports=vectors, coefficients=_numbers(rng, vectors or FEATURES) / 2,
        rho=_numbers(rng, 1), one_class=int(rng.integers(2)), post_transform=transform, **_kernel(rng, vectors),
    )  # fmt: skip


def svm_classifier(rng, transform):
    count = _one_of(rng, 2, 2, 3, 4)
    pairs, counts = count * (count - 1) // 2, rng.integers(1, 4, count) * _one_of(rng, 0, 1, 1)
    attrs = _labels(rng, count, "ints") | _kernel(rng, vectors := int(counts.sum()))
    if vectors:
        attrs["vectors_per_class"] = counts
    if rng.random() < 0.4:
        attrs |= {"prob_a": _numbers(rng, pairs) - 2, "prob_b": _numbers(rng, pairs)}
    weights = _numbers(rng, vectors * (count - 1) or count * FEATURES, _one_of(rng, -1, 0)) / 2
    rho = _numbers(rng, pairs if vectors else 1)
    return ml("SVMClassifier", "x", "label y", coefficients=weights, rho=rho, post_transform=transform, **attrs)


KINDS = (
    tree_classifier, tree_regressor, tree_classifier, tree_ensemble, linear_regressor, linear_classifier,
    svm_regressor, svm_classifier,
)  # fmt: skip


def random_model(seed):
    """One node, and samples of halves, which fall on its thresholds. Trees get missing values and infinities too."""
    rng, kind = np.random.default_rng(seed), KINDS[seed % len(KINDS)]
    x = (rng.integers(-4, 5, (24, FEATURES)) / 2).astype("float32")
    if "tree" in kind.__name__:
        x[rng.random(x.shape) < 0.2] = np.nan
        x[rng.random(x.shape) < 0.1] = _one_of(rng, np.inf, -np.inf)
    # For one score of two classes, onnxruntime leaves half of PROBIT's result unset.
    return kind(rng, _one_of(rng, *TRANSFORMS[: 4 if "classifier" in kind.__name__ else 5])), x


def assert_random_model_converts(seed, path, targets):
    """PROBIT is finite only for scores between 0 and 1, so only what is finite in the source is compared."""
    model, x = random_model(seed)
    opset = 5 if model.op_type == "TreeEnsemble" else 3
    write_nodes(path, [model], {"x": x}, " ".join(model.output), dynamic={"x": ("N", FEATURES)}, ml_opset=opset)
    wanted = source_results(path, {"x": x})
    for target in targets:
        conversion = mconv.convert(path, path.with_name(target), check=False)
        batches = np.split(x, len(x)) if target.endswith(".param") else [x]
        results = zip(*run_converted_on_each(conversion, [[batch] for batch in batches]))
        for parts, want in zip(results, wanted, strict=True):
            got, is_finite = np.reshape(parts, want.shape), np.isfinite(want)
            np.testing.assert_allclose(got[is_finite], want[is_finite], rtol=1e-3, atol=2e-4)


def run_converted_on_each(conversion, cases):
    path, names = conversion.files[0], [port.name for port in conversion.outputs]
    model = ModelFile(BY_SUFFIX[path.suffix].key, path, path.with_suffix(".bin"), conversion.inputs, names)
    runner = open_runner(model, path.parent)
    return [runner.run([[case]])[0] for case in cases]

"""The ops of ai.onnx.ml."""

from collections import defaultdict
from functools import partial

import numpy as np
import pytest

import mconv
from helpers.classical_models import MODES, assert_random_model_converts, ml, tensor
from helpers.onnx_cases import TARGETS, assert_converts, node, write_nodes
from helpers.runtimes import signed, whole

# Halves, so that features fall on thresholds and categories.
X = np.round(signed((8, 4)) * 2) / 2


def trees(prefix, targets, low=-1, is_boosted=False, seed=0):
    """The attributes of six trees of unequal depth with tests of every kind. The first is a single leaf."""
    rng, attrs = np.random.default_rng(seed), defaultdict(list)

    def grow(tree, number, depth):
        is_leaf = not depth or (number > 2 and rng.random() < 0.3)
        row = {
            "treeids": tree, "nodeids": number, "featureids": rng.integers(4), "values": rng.integers(-2, 3) / 2,
            "modes": "LEAF" if is_leaf else rng.choice(MODES), "missing_value_tracks_true": rng.integers(2),
            "truenodeids": 0 if is_leaf else 2 * number + 1, "falsenodeids": 0 if is_leaf else 2 * number + 2,
        }  # fmt: skip
        for key, value in row.items():
            attrs[f"nodes_{key}"].append(np.asarray(value).item())
        if not is_leaf:
            grow(tree, 2 * number + 1, depth - 1)
            grow(tree, 2 * number + 2, depth - 1)
            return
        for target in [targets[tree % len(targets)]] if is_boosted else targets:
            vote = {"treeids": tree, "nodeids": number, "ids": target, "weights": rng.uniform(low, 1) / 6}
            for key, value in vote.items():
                attrs[f"{prefix}_{key}"].append(value)

    for tree in range(6):
        grow(tree, 0, min(tree, 3))
    return attrs


def svm(classes, **attrs):
    counts = [2, 3, 1, 2][:classes]
    return svm_classifier(
        classlabels_ints=[3, 5, 8, 9][:classes], vectors_per_class=counts, support_vectors=signed((sum(counts), 4), 1),
        rho=signed((classes * (classes - 1) // 2,), 2) / 4, coefficients=signed((classes - 1, sum(counts)), 3), **attrs,
    )  # fmt: skip


tree_classifier = partial(ml, "TreeEnsembleClassifier", "x", "label y")
linear_classifier = partial(ml, "LinearClassifier", "x", "label y")
svm_classifier = partial(ml, "SVMClassifier", "x", "label y", kernel_params=[0.0] * 3)
svm_regressor = partial(ml, "SVMRegressor", "x", rho=[0.2], kernel_params=[0.0] * 3)
VECTORS = {"n_supports": 5, "coefficients": signed((5,), 1), "support_vectors": X[:5] + 0.01}
THREE = {"coefficients": signed((3, 4), 1), "intercepts": [0.1, -0.3, 0.2]}
CASES = {
    "scaler and normalisers": [
        ml("Scaler", "x", "s", offset=[1.0, -2.0, 0.5, 0.0], scale=[2.0, 0.5, -1.0, 3.0]),
        *(ml("Normalizer", "s", norm, norm=norm) for norm in ("MAX", "L1", "L2")),
        ml("FeatureVectorizer", "MAX L1 L2", inputdimensions=[4, 3, 5]),
    ],
    "imputer and binariser": [
        ml("Imputer", "x", "i", replaced_value_float=0.5, imputed_value_floats=[1.0, -2.0, 3.0, -4.0]),
        ml("Binarizer", "i", threshold=-0.5),
    ],
    "one-hot encoder": [ml("ArrayFeatureExtractor", "x picks", "p"), ml("OneHotEncoder", "p", cats_int64s=[1, -1, 0])],
    "label encoder": [
        ml("LabelEncoder", "x", "i", keys_floats=[0.5, -1.0, 1.5], values_int64s=[7, -3, 2], default_int64=4),
        ml("LabelEncoder", "i", keys_int64s=[4, 7, -3], values_floats=[0.1, 0.2, -0.3]),
    ],
    "strings from numbers": [
        node("Cast", "x", "i", to=7),
        ml("CategoryMapper", "i", "s", cats_int64s=[1, -1, 0], cats_strings=["a", "b", "a"]),
        ml("LabelEncoder", "s", keys_strings=["b", "a"], values_strings=["no", "yes"], default_string="?"),
    ],
    "linear regressor": [ml("LinearRegressor", "x", targets=3, **THREE)],
    "probit": [
        ml("LinearRegressor", "x", coefficients=[0.05, 0.1, 0.0, 0.0], intercepts=[0.52], post_transform="PROBIT")
    ],
    "linear classifier": [linear_classifier(classlabels_ints=[4, -2, 7], post_transform="SOFTMAX", **THREE)],
    "softmax without zeros": [
        linear_classifier(
            classlabels_ints=[0, 1, 2], coefficients=np.eye(3, 4), intercepts=[0.0, 0.0, 0.1],
            post_transform="SOFTMAX_ZERO",
        )
    ],
    "one score for two classes": [
        linear_classifier(classlabels_strings=["no", "yes"], coefficients=signed((4,)), intercepts=[0.1])
    ],
    "SVM without vectors": [svm_regressor(coefficients=signed((4,)), one_class=1)],
    "SVM with a narrow kernel": [svm_regressor(kernel_type="RBF", kernel_params=[900.0, 0.0, 0.0], **VECTORS)],
    "SVM with a sigmoid": [svm_regressor(kernel_type="SIGMOID", kernel_params=[0.3, 0.2, 0.0], **VECTORS)],
    "SVM of two classes": [svm(2)],
    "SVM of four classes": [svm(4, kernel_type="POLY", kernel_params=[0.3, -0.5, 3.0])],
    "SVM with two probabilities": [svm(2, prob_a=[-0.8], prob_b=[0.1])],
    "SVM with three probabilities": [
        svm(3, kernel_type="RBF", kernel_params=[0.2, 0.0, 0.0], prob_a=[-3.0, -2.0, -4.0], prob_b=[0.1, -0.2, 0.3])
    ],
    "SVM classifier without vectors": [
        svm_classifier(classlabels_ints=[2, 5], coefficients=signed((2, 4), 4), rho=[-1.0])
    ],
    "forest": [tree_classifier(classlabels_strings=["a", "b", "c"], **trees("class", [0, 1, 2], low=0))],
    "boosted trees": [
        tree_classifier(
            classlabels_int64s=[5, 6, 9], base_values=[0.1, 0.0, 0.2], post_transform="SOFTMAX",
            **trees("class", [0, 1, 2], is_boosted=True),
        )
    ],
    "a class without votes": [tree_classifier(classlabels_int64s=[0, 1, 2], **trees("class", [0, 2], low=-3))],
    "forest of two classes": [tree_classifier(classlabels_int64s=[3, 7], **trees("class", [0], low=0))],
    "boosted trees of two classes": [
        tree_classifier(classlabels_int64s=[3, 7], base_values=[0.05], post_transform="LOGISTIC", **trees("class", [0]))
    ],
    "votes for both of two classes": [tree_classifier(classlabels_int64s=[0, 1], **trees("class", [0, 1]))],
    **{
        f"{kind} of trees": [
            ml(
                "TreeEnsembleRegressor", "x", n_targets=3, aggregate_function=kind, base_values=[1.0, -1.0, 0.5],
                **trees("target", [0, 2], is_boosted=kind == "MIN"),
            )
        ]
        for kind in ("AVERAGE", "MIN", "MAX")
    },
    "sets of categories": [
        ml(
            "TreeEnsemble", "x", n_targets=2, tree_roots=[0, 3], nodes_featureids=[0, 1, 1, 2],
            nodes_modes=tensor([6, 4, 4, 6], "uint8"), nodes_splits=tensor([0, 0.5, -1, 0]),
            membership_values=tensor([0, 2, 1, np.nan, 0, 1, np.nan]),
            nodes_truenodeids=[0, 1, 1, 3], nodes_trueleafs=[1, 1, 1, 1],
            nodes_falsenodeids=[1, 2, 2, 4], nodes_falseleafs=[0, 0, 1, 1],
            leaf_targetids=[0, 1, 0, 1, 0], leaf_weights=tensor([1, -2, 4, 8, -16]),
        )
    ],
}  # fmt: skip


def write_case(path, nodes, x=X, **weights):
    outputs = "label y" if any("label" in each.output for each in nodes) else "y"
    opset = 5 if nodes[0].op_type == "TreeEnsemble" else 3
    return write_nodes(path, nodes, {"x": x}, outputs, dynamic={"x": ("N", 4)}, ml_opset=opset, picks=[3, 0], **weights)


@pytest.mark.parametrize("name", CASES)
def test_op(name, tmp_path):
    assert_converts(write_case(tmp_path / "a.onnx", CASES[name]), {"x": X})


def test_missing_values(tmp_path):
    nodes = [
        ml("TreeEnsembleRegressor", "x", "t", n_targets=1, **trees("target", [0])),
        ml("Imputer", "x", "i", replaced_value_float=np.nan, imputed_value_floats=[0.25]),
        node("Concat", "t i", axis=1),
    ]
    source, x = write_case(tmp_path / "a.onnx", nodes), np.tile(X, (8, 1))
    assert_converts(source, {"x": np.where(whole(x.shape, 0, 3) == 0, np.float32("nan"), x)[:24]})


@pytest.mark.parametrize("seed", range(24))
def test_random_model(seed, tmp_path):
    assert_random_model_converts(seed, tmp_path / "a.onnx", [TARGETS[seed // 8 % 3]])


STUMP = {
    "nodes_treeids": [0] * 3, "nodes_nodeids": [0, 1, 2], "nodes_featureids": [1] * 3, "nodes_values": [0.0, 0.5, 0.25],
    "nodes_modes": ["BRANCH_LEQ", "LEAF", "LEAF"], "nodes_truenodeids": [1, 0, 0], "nodes_falsenodeids": [2, 0, 0],
}  # fmt: skip
ONE_CLASS_EACH = {"class_treeids": [0, 0], "class_nodeids": [1, 2], "class_ids": [0, 1], "class_weights": [0.7, 0.4]}


@pytest.mark.parametrize(
    "model",
    [
        ml(
            "TreeEnsembleRegressor", "x", n_targets=1, base_values=[5.0], target_treeids=[0, 0], target_nodeids=[1, 1],
            target_ids=[0, 0], target_weights=[-1.0, 2.0], **STUMP,
        ),
        tree_classifier(classlabels_int64s=[3, 7], **STUMP, **ONE_CLASS_EACH),
        linear_classifier(
            classlabels_ints=[3, 7], coefficients=signed((4,)), intercepts=[0.5], post_transform="LOGISTIC"
        ),
    ],
    ids=["leaves with two weights and none", "leaves that vote for one class each", "logistic regression"],
)  # fmt: skip
def test_what_the_standard_leaves_open(model, tmp_path):
    assert_converts(write_case(tmp_path / "a.onnx", [model]), {"x": X}, TARGETS[:1])


def test_a_score_that_onnxruntime_leaves_unset_is_refused(tmp_path):
    model = tree_classifier(classlabels_int64s=[3, 7], base_values=[0.5], **STUMP, **ONE_CLASS_EACH)
    with pytest.raises(mconv.ModelError, match="do not define one base value"):
        mconv.convert(write_case(tmp_path / "a.onnx", [model]), tmp_path / "b.onnx")


@pytest.mark.parametrize("version", [3, 4])
def test_nan_as_a_key(version, tmp_path):
    model, x = ml("LabelEncoder", "x", keys_floats=[1.0, np.nan], values_floats=[2.0, 3.0]), np.float32([np.nan, 1, -1])
    assert_converts(write_nodes(tmp_path / "a.onnx", [model], {"x": x}, "y", ml_opset=version), {"x": x}, TARGETS[:2])


def test_an_input_of_strings_goes_with_the_outputs_that_need_it(tmp_path):
    nodes = [node("Abs", "x", "y"), ml("LabelEncoder", "name", "id", keys_strings=["a"], values_int64s=[1])]
    source = write_nodes(tmp_path / "a.onnx", nodes, {"x": X, "name": np.array(["a"], object)}, "y id")
    conversion = mconv.convert(source, tmp_path / "b.onnx", output_tensors=["y"])
    assert conversion.status == "ok" and [port.name for port in conversion.inputs] == ["x"]


def test_labels_become_indices_and_maps_a_tensor(tmp_path):
    nodes = [
        ml("LinearRegressor", "x", "s", targets=3, **THREE),
        node("ArgMax", "s", "i", axis=1),
        ml("ArrayFeatureExtractor", "names i", "n"),
        node("Reshape", "n flat", "label"),
        ml("ZipMap", "s", classlabels_strings=["owl", "cat", "dog"]),
    ]
    source = write_case(tmp_path / "a.onnx", nodes, names=np.array(["owl", "cat", "dog"], object), flat=[-1])
    scores = X @ THREE["coefficients"].T + THREE["intercepts"]
    assert_converts(source, {"x": X}, wanted=[scores.argmax(axis=1), scores])
    conversion = mconv.convert(source, tmp_path / "b.onnx")
    assert conversion.check.verdict == "equivalent"
    assert sum('["owl", "cat", "dog"]' in note for note in conversion.notes) == 2


def test_every_layer_before_a_threshold_keeps_fp32_on_phones(tmp_path):
    nodes = [node("Tanh", "x", "t"), ml("TreeEnsembleRegressor", "t", n_targets=1, **trees("target", [0]))]
    source = write_case(tmp_path / "a.onnx", nodes)
    conversion = mconv.convert(source, tmp_path / "n.param", check=False, input_ranges={"x": (-2, 2)})
    layers = conversion.files[0].read_text().splitlines()[3:]
    assert [line for line in layers if "31=23" not in line and not line.startswith("Reshape")] == []


@pytest.mark.parametrize(
    ("changed", "reason"),
    [
        ({"nodes_truenodeids": [0, 0]}, "cycle"),
        ({"nodes_truenodeids": [7, 0]}, "a node that they lack"),
        ({"nodes_featureids": [4, 0]}, "not among the 4"),
        ({"target_ids": [1]}, "more than its 1 targets"),
    ],
)
def test_damaged_trees_are_refused(changed, reason, tmp_path):
    attrs = {
        "nodes_treeids": [0, 0], "nodes_nodeids": [0, 1], "nodes_featureids": [0, 0], "nodes_values": [0.0, 0.0],
        "nodes_modes": ["BRANCH_LT", "LEAF"], "nodes_truenodeids": [1, 0], "nodes_falsenodeids": [1, 0],
        "target_treeids": [0], "target_nodeids": [1], "target_ids": [0], "target_weights": [1.0],
    }  # fmt: skip
    source = write_case(tmp_path / "a.onnx", [ml("TreeEnsembleRegressor", "x", n_targets=1, **attrs | changed)])
    with pytest.raises(mconv.ModelError, match=reason):
        mconv.convert(source, tmp_path / "b.onnx")


def test_arithmetic_on_strings_is_refused(tmp_path):
    nodes = [linear_classifier(classlabels_strings=["a", "b", "c"], **THREE), node("Equal", "label names", "same")]
    source = write_nodes(tmp_path / "a.onnx", nodes, {"x": X}, "same", 19, names=np.array(["c"], object))
    with pytest.raises(mconv.ModelError, match="works on strings"):
        mconv.convert(source, tmp_path / "b.onnx")

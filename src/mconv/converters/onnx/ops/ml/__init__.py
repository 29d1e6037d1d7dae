"""Classical models, as scikit-learn, LightGBM, XGBoost and Core ML export them. They become ordinary tensor ops.

Where the standard is vague, as on the scores of two classes, the results are those of onnxruntime.
"""

from mconv.converters.onnx.ops.ml import features, linear, trees

__all__ = ["features", "linear", "trees"]

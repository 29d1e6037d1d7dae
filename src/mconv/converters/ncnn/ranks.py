"""Works out the ranks of a graph's inputs from the layers that use them. The file does not state them."""

from __future__ import annotations

from collections.abc import Sequence

from mconv.converters.ncnn.param import Layer
from mconv.schemas.ncnn_layers import UNSET
from mconv.schemas.ncnn_weights import blob_shape

_KEEP_RANK = """AbsVal BatchNorm Bias BNLL Cast CELU Clip Concat CumulativeSum DeepCopy Dropout Eltwise ELU
Erf Exp Flip GELU GLU GroupNorm HardSigmoid HardSwish LayerNorm Log Mish Noop Packing Permute Power PReLU
Quantize ReLU RMSNorm Scale SELU Shrink Sigmoid Slice Softmax Softplus Split Swish TanH Threshold UnaryOp
Crop CopyTo Padding Normalize""".split()  # noqa: SIM905
_JOIN_ALL_INPUTS = ("Concat", "Eltwise", "CopyTo", "Noop")
_IMAGE_LAYERS = """Convolution ConvolutionDepthWise Deconvolution DeconvolutionDepthWise DeformableConv2D
Pooling Interp LRN InstanceNorm MVN PixelShuffle Reorg ShuffleChannel Unfold PriorBox ROIPooling ROIAlign
PSROIPooling YoloV5Focus YoloDetectionOutput Yolov3DetectionOutput SDPA RotaryEmbed InverseSpectrogram
rife.Warp Proposal""".split()  # noqa: SIM905
# The ranks of a layer's inputs, where they are not all alike. The last one repeats.
_INPUT_RANKS = {
    "Embed": [1], "Spectrogram": [1], "Fold": [2], "LSTM": [2], "GRU": [2], "RNN": [2], "Proposal": [3, 3, 1],
    "ROIPooling": [3, 1], "ROIAlign": [3, 1], "PSROIPooling": [3, 1], "RotaryEmbed": [3, 2], "Gemm": [2, 2, 0],
    "rife.Warp": [3], "DeformableConv2D": [3], "Yolov3DetectionOutput": [3], "YoloDetectionOutput": [3],
    "PriorBox": [3],
}  # fmt: skip


def _input_ranks(layer: Layer) -> list[int]:
    """The ranks that a layer needs of its inputs, with 0 for one that it leaves open. The last one repeats."""
    if layer.kind in ("MultiHeadAttention", "SDPA"):
        masks = 1 if layer.attn_mask else 0
        caches = 2 if layer.kv_cache else 0
        rank = 3 if layer.kind == "SDPA" else 2
        return [rank] * (len(layer.inputs) - masks - caches) + [2] * masks + [3]
    if layer.kind.endswith(("1D", "3D")):
        return [int(layer.kind[-2]) + 1, 0]
    if layer.kind == "Einsum":
        return [len(term) for term in "".join(map(chr, layer.equation_mat)).split("-")[0].split(",")]
    if layer.kind in _INPUT_RANKS:
        return _INPUT_RANKS[layer.kind]
    return [3, 0] if layer.kind in _IMAGE_LAYERS else [0]


def _output_rank(layer: Layer) -> int:
    if layer.kind in ("Input", "MemoryData"):
        return len(blob_shape(layer))
    if layer.kind == "Reshape" and not layer.shape_expr:
        return [layer.w, layer.h, layer.c, layer.d, UNSET].index(UNSET)
    if layer.kind.startswith(("Convolution", "Deconvolution")):
        return _input_ranks(layer)[0]
    return {"Embed": 2, "Flatten": 1, "Interp": 3, "LSTM": 2, "GRU": 2, "RNN": 2}.get(layer.kind, 0)


def infer_ranks(layers: Sequence[Layer], constants: set[str]) -> dict[str, int]:
    """The ranks of blobs. Those that must share a rank form a set, for which the first layer to fix one decides."""
    parents: dict[str, str] = {}

    def root(blob: str) -> str:
        while blob in parents:
            blob = parents[blob]
        return blob

    def inputs_of_same_rank(layer: Layer) -> list[str]:
        """The inputs that have the rank of the layer's outputs."""
        if layer.kind == "BinaryOp":
            varying = [blob for blob in layer.inputs if root(blob) not in constants]
            return varying if len({*map(root, varying)}) == 1 else []
        if layer.kind in _JOIN_ALL_INPUTS:
            return layer.inputs
        return layer.inputs[:1] if layer.kind in _KEEP_RANK else []

    usable = [layer for layer in layers if not layer.problem]
    for layer in usable:
        if joined := inputs_of_same_rank(layer):
            for blob in joined[1:] + layer.outputs:
                if root(blob) != root(joined[0]):
                    parents[root(blob)] = root(joined[0])
    ranks: dict[str, int] = {}
    for layer in usable:
        stated = _input_ranks(layer)
        known = [
            *zip(layer.inputs, stated + stated[-1:] * len(layer.inputs)),
            *((blob, _output_rank(layer)) for blob in layer.outputs[:1]),
        ]
        for blob, rank in known:
            if rank:
                ranks.setdefault(root(blob), rank)
    return {blob: ranks[root(blob)] for layer in layers for blob in layer.outputs if root(blob) in ranks}

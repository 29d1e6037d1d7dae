"""onnxruntime's own ops, which its optimiser and its quantisers write. They are read as ops of the shared graph."""

from mconv.converters.onnx.ops.microsoft import attention, blocks, embedding, fused, grouped_attention, nchwc, qlinear

__all__ = ["attention", "blocks", "embedding", "fused", "grouped_attention", "nchwc", "qlinear"]

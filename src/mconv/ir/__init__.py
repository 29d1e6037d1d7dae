"""The shared intermediate representation: ONNX's semantics, symbolic sizes, weights on disk."""

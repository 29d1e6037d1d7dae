"""PyTorch, which is a source only. Its own exporter translates a model, in a child process."""

from mconv.converters.torch.reader import TorchReader

__all__ = ["TorchReader"]

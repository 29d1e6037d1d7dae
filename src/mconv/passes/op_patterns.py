"""A pattern for each declared op and family, under its own name: `from mconv.passes.op_patterns import Mul`."""

from mconv.ir import ops
from mconv.ir.node import Node
from mconv.passes.patterns import OpPattern


def __getattr__(name: str) -> OpPattern:
    op = getattr(ops, name, None)
    if not (isinstance(op, type) and issubclass(op, Node)):
        raise AttributeError(f'there is no op "{name}"')
    return OpPattern(op)

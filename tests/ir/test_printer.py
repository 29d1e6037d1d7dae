"""The text form of a graph."""

import textwrap

import numpy as np

from mconv.ir import dims, ops
from mconv.ir.builder import Builder
from mconv.ir.graph import Graph, Origin, Output, Value
from mconv.ir.ops.control import branch
from mconv.ir.printer import format_graph
from mconv.ir.tensors import FileTensor


def test_the_text_shows_names_types_attributes_constants_layers_and_bodies():
    x, flag = Value((1, 3, dims.symbol("L")), "float32", "x"), Value((), "bool", "flag")
    b = Builder(graph := Graph([x, flag]))
    b.origins = (Origin("1", "stem", "Conv"), Origin("2", "shift", "Add"))
    weight, bias = b.const(np.ones((2, 3, 3)), "float32"), b.const([0.1, -2], "float32")
    y = b.op(ops.Conv, x, weight, bias, strides=(1,), dilations=(1,), pads=((0, 0),), group=1)
    y.name, b.origins = "features", ()
    (y,) = branch(b, flag, [y], [lambda given: [b.clip(*given, high=6)], lambda given: given])
    b.same_size(x.shape[2], 9)
    graph.outputs = [Output("result", y)]
    assert format_graph(graph) == textwrap.dedent("""\
        graph(%x: float32[1,3,L], %flag: bool[]) {
          %features: float32[1,2,L-2] = Conv(%x, float32[2,3,3]{...}, float32[2]{0.1, -2}, strides=[1], \
dilations=[1], pads=[[0,0]])  ; layer 1 "stem" (Conv), layer 2 "shift" (Add)
          %1: float32[1,2,L-2] = If(%flag, %features)
            then_body(%2: float32[1,2,L-2]) {
              %3: float32[1,2,L-2] = Clip(%2, high=6)
              return %3
            }
            else_body(%4: float32[1,2,L-2]) {
              return %4
            }
          return %1 as "result"
        }
        assume L == 9
        """)


def test_large_weights_are_not_read_even_for_a_short_constant(tmp_path):
    x = Value((2, 4096), "float32", "x")
    b = Builder(graph := Graph([x]))
    weights = b.const(FileTensor(tmp_path / "missing.bin", 0, (2, 4096), "float16").astype("float32"))
    sums = b.reduce(ops.ReduceSum, weights, [1])
    graph.outputs = [Output("y", b.add(b.mul(x, weights), sums))]
    text = format_graph(graph)
    assert "Mul(%x, float32[2,4096]{stored as float16})" in text
    assert "float32[2,1]{...})" in text


def test_names_from_a_model_stay_on_one_line_and_apart():
    name = 'a\n"b"\x1b[2J\u2028\udcff'
    first, second = (Value((2,), "float32", name) for _ in range(2))
    b = Builder(graph := Graph([first, second]))
    b.origins = (Origin("0", name, "Sub\r"),)
    graph.outputs = [Output(name, b.sub(first, second))]
    lines = format_graph(graph).encode().decode().splitlines()
    assert len(lines) == 4
    assert all(line.isprintable() for line in lines)
    assert r'Sub(%"a\n\"b\"\x1b[2J\u2028\udcff", %"a\n\"b\"\x1b[2J\u2028\udcff.1")' in lines[1]

"""The layers and tensors of a Paddle program, and the table of its ops."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from mconv.converters.listed_layers import ListedLayer
from mconv.errors import Unsupported
from mconv.files.paddle_programs import INPUTS, attributes_of, kind_of, results_of, tensor_names
from mconv.ir.builder import Builder
from mconv.ir.dims import Dim
from mconv.ir.graph import Origin, Value
from mconv.results.conversions import Port

DTYPES = {
    "t_f32": "float32", "t_f16": "float16", "t_bf16": "bfloat16", "t_f64": "float64", "t_i8": "int8", "t_ui8": "uint8",
    "t_i16": "int16", "t_i32": "int32", "t_i64": "int64", "t_bool": "bool",
}  # fmt: skip
# They change no result. A result's type is also stated with the result.
_IGNORED = {"struct_name", "place", "name", "col", "dtype", "is_test", "seed", "fix_seed", "stop_gradient"}
_REQUIRED: Any = object()


@dataclass(frozen=True, eq=False)
class Layer(ListedLayer):
    """`lengths` has, for each argument, how many of the inputs it is a list of, or None for a single one."""

    lengths: Sequence[int | None]
    attributes: Mapping[str, Any]
    dtype: str
    _read: set[str] = field(default_factory=set)

    @property
    def kind(self) -> str:
        """An op that works in place computes the same."""
        return self.origin.kind.rstrip("_")

    def get(self, name: str, default: Any = _REQUIRED) -> Any:
        self._read.add(name)
        if name not in self.attributes and default is _REQUIRED:
            raise Unsupported(f'it lacks the attribute "{name}"')
        return self.attributes.get(name, default)

    def choice(self, name: str, options: Collection[Any], default: Any = _REQUIRED) -> Any:
        if (chosen := self.get(name, default)) not in options:
            raise Unsupported(f"mconv does not handle its {name}={chosen}, only {', '.join(map(str, options))}")
        return chosen

    def ignore(self, *names: str) -> None:
        self._read.update(names)

    def require_all_read(self) -> None:
        if unread := self.attributes.keys() - self._read - _IGNORED:
            raise Unsupported(f'mconv does not handle its attribute "{min(unread)}"')

    def arguments(self, values: Sequence[Value | None]) -> list[Any]:
        given = iter(values)
        return [next(given) if length is None else [*itertools.islice(given, length)] for length in self.lengths]


def sizes(b: Builder, given: Value | Sequence[Value], low: float = -1) -> list[Dim]:
    """A list of integers, which may come as one tensor or as one for each."""
    return [size for part in ([given] if isinstance(given, Value) else given) for size in b.as_sizes(part, low)]


def integers(given: Value | Sequence[Value], what: str) -> list[int]:
    return [number for part in ([given] if isinstance(given, Value) else given) for number in part.integers(what)]


class Program:
    """Lists of tensors are taken apart here, so that layers see only tensors."""

    def __init__(self, ops: Sequence[Any]) -> None:
        self.layers, self.tensors, self.weights = list[Layer](), dict[int, Port](), list[int]()
        self._names = tensor_names(ops)
        # What each number of the file stands for now: a tensor or a list of them.
        self._meanings: dict[int, Any] = {0: None}
        self._new_numbers: Iterator[int] = itertools.count(max(self._names, default=0) + 1)
        ports: dict[bool, list[tuple[int, int]]] = {True: [], False: []}
        for number, op in enumerate(ops):
            kind, attributes, results = kind_of(op), attributes_of(op), [each["%"] for each in results_of(op)]
            given = [self._meanings[each["%"]] for each in op.get("I", ())]
            if op["#"] in ("0.combine", "0.split", "0.slice"):
                parts = [given] if kind == "combine" else given[0][attributes.get("index", 0) :]
                self._meanings.update(zip(results, parts))
                continue
            outputs = [tensor for result in results_of(op) for tensor in self._declare(result)]
            if kind in (*INPUTS, "fetch"):
                ports[kind in INPUTS].append((attributes.get("col", number), outputs[0]))
            if kind == "p" and not op["OA"][0]:  # it is not saved, and serves training
                self._meanings[results[0]] = None
            elif kind == "p":
                self.weights += outputs
            elif kind not in INPUTS:
                self._add_layer(number, kind, attributes, given, outputs)
                # Later ops may still name the tensor that it has changed.
                if kind.endswith("_") and kind not in ("batch_norm_", "rnn_") and given and results:
                    self._meanings[op["I"][kind == "assign_out_"]["%"]] = self._meanings[results[0]]
        self.inputs, self.outputs = ([tensor for _, tensor in sorted(ports[side])] for side in (True, False))

    def _declare(self, result: Any) -> list[int]:
        number, stated = result["%"], result["TT"]
        if kind_of(stated) != "t_vec":
            self._meanings[number], self.tensors[number] = number, _port(self._names[number], stated)
            return [number]
        self._meanings[number] = parts = [next(self._new_numbers) for _ in stated["D"]]
        for at, (part, own) in enumerate(zip(parts, stated["D"])):
            self.tensors[part] = _port(f"{self._names[number]}[{at}]", own)
        return parts

    def _add_layer(
        self, number: int, kind: str, attributes: dict[str, Any], given: list[Any], outputs: list[int]
    ) -> None:
        first = self.tensors[outputs[0]] if outputs else Port(kind, None, "")
        inputs = [tensor for each in given for tensor in (each if isinstance(each, list) else [each])]
        lengths = [len(each) if isinstance(each, list) else None for each in given]
        self.layers.append(
            Layer(Origin(str(number), first.name, kind), inputs, outputs, lengths, attributes, first.dtype)
        )


def _port(name: str, stated: Any) -> Port:
    if kind_of(stated) != "t_dtensor":
        return Port(name, None, kind_of(stated))
    element, shape = stated["D"][:2]
    return Port(
        name, tuple(int(size) if size >= 0 else "?" for size in shape), DTYPES.get(kind_of(element), kind_of(element))
    )

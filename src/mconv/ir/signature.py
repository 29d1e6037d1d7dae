"""The inputs and attributes of an op, as its class declares them."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

_REQUIRED, _WEIGHT, _OPTIONAL, _VARIADIC = "Value", "Weight", "Value | None", "Sequence[Value]"


@dataclass(frozen=True)
class Input:
    """A named input. As a descriptor, it reads and writes its slot of `node.inputs`."""

    name: str
    slot: int
    is_weight: bool
    is_optional: bool
    is_variadic: bool

    def __get__(self, node: Any, owner: type | None = None) -> Any:
        if node is None:
            return self
        return node.inputs[self.slot :] if self.is_variadic else node.inputs[self.slot]

    def __set__(self, node: Any, value: Any) -> None:
        node.inputs[slice(self.slot, None) if self.is_variadic else self.slot] = value


@dataclass(frozen=True)
class Attribute:
    """A typed attribute. Its default, if it has one, is an attribute of the class that declares it."""

    name: str
    owner: type

    @property
    def is_required(self) -> bool:
        return self.name not in vars(self.owner)

    @property
    def type_name(self) -> str:
        """Its type, as it is written in the declaration."""
        return inspect.get_annotations(self.owner)[self.name]

    @cached_property
    def annotation(self) -> Any:
        return inspect.get_annotations(self.owner, eval_str=True)[self.name]


class Signature:
    """What an op takes. Fields before `_: KW_ONLY` are inputs, and those after it are attributes."""

    def __init__(self, op: type, inherited: Sequence[Signature] = ()) -> None:
        self.op_type = op.__name__
        self.inputs: list[Input] = max((list(base.inputs) for base in inherited), key=len, default=[])
        self.attributes: dict[str, Attribute] = {}
        for base in inherited:
            self.attributes |= base.attributes
        if inherited:
            self._add_fields(op)
        self.required = frozenset(name for name, attribute in self.attributes.items() if attribute.is_required)
        self.is_variadic = any(declared.is_variadic for declared in self.inputs)
        self.weight_slots = tuple(declared.slot for declared in self.inputs if declared.is_weight)

    def _add_fields(self, op: type) -> None:
        is_attribute = False
        for name, annotation in inspect.get_annotations(op).items():
            if not isinstance(annotation, str):
                raise TypeError(f"the module of {self.op_type} needs `from __future__ import annotations`")
            if annotation == "KW_ONLY":
                is_attribute = True
            elif annotation.startswith("ClassVar"):
                continue
            elif is_attribute:
                self.attributes[name] = Attribute(name, op)
            elif annotation in (_REQUIRED, _WEIGHT, _OPTIONAL, _VARIADIC):
                kinds = annotation == _WEIGHT, annotation == _OPTIONAL, annotation == _VARIADIC
                self.inputs.append(Input(name, len(self.inputs), *kinds))
            else:
                raise TypeError(f"{self.op_type}.{name} is no input, so it must come after `_: KW_ONLY`")

    def bind_inputs(self, arguments: Sequence[Any], keywords: dict[str, Any]) -> list[Any]:
        """The flat list of inputs of a call. Takes the inputs that are passed by name out of `keywords`."""
        inputs = list(arguments)
        if len(inputs) != len(self.inputs):
            if len(inputs) > len(self.inputs):
                raise TypeError(self._wrong_count(len(inputs)))
            inputs += [keywords.pop(declared.name, None) for declared in self.inputs[len(inputs) :]]
        if self.is_variadic:
            inputs[-1:] = inputs[-1]
        return inputs

    def input_fault(self, inputs: Sequence[Any]) -> str | None:
        """What is wrong with a flat list of inputs."""
        if len(inputs) != len(self.inputs) and not (self.is_variadic and len(inputs) >= len(self.inputs) - 1):
            return self._wrong_count(len(inputs))
        if None in inputs:
            for slot, value in enumerate(inputs):
                if value is None and not self.input_at(slot).is_optional:
                    return f'{self.op_type} lacks its input "{self.input_at(slot).name}"'
        return None

    def attribute_fault(self, attributes: Mapping[str, Any]) -> str | None:
        """What is wrong with the names of these attributes."""
        if not attributes.keys() <= self.attributes.keys():
            return f'{self.op_type} has no attribute "{min(attributes.keys() - self.attributes.keys())}"'
        if not self.required <= attributes.keys():
            return f'{self.op_type} lacks its attribute "{min(self.required - attributes.keys())}"'
        return None

    def input_at(self, slot: int) -> Input:
        return self.inputs[min(slot, len(self.inputs) - 1)]

    def _wrong_count(self, count: int) -> str:
        names = ", ".join(declared.name for declared in self.inputs)
        return f"{self.op_type} takes the inputs ({names}), but gets {count}"

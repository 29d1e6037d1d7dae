"""The frame of a snippet for a model with state. It calls the model in a loop, and with a decoder it generates."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from mconv.results.conversions import Port, State

# A number fills the whole input.
Content: TypeAlias = int | Literal["tokens", "positions"]
PRINT_SHAPES = "print([np.shape(output) for output in outputs])"
_STEPS = 8


@dataclass(frozen=True)
class Feed:
    """An input of each call. Sizes may be formulas over `count` and `past`, the numbers of new and earlier tokens."""

    port: Port
    content: Content

    @property
    def sizes(self) -> list[str]:
        return [*map(str, self.port.shape or ())]

    def numpy(self) -> str:
        shape, dtype = f"[{', '.join(self.sizes)}]", self.port.dtype
        if self.content == "tokens":
            return f"np.array(tokens[past:], {dtype!r}).reshape({shape})"
        if self.content == "positions":
            return f"np.full({shape}, np.arange(past, past + count), {dtype!r})"
        if self.content in (0, 1):
            return f"np.{'ones' if self.content else 'zeros'}({shape}, {dtype!r})"
        return f"np.full({shape}, {self.content}, {dtype!r})"

    def c_element(self) -> str:
        """Element number `i`."""
        if isinstance(self.content, int):
            return str(self.content)
        return {"tokens": "tokens[past + i]", "positions": "past + i % count"}[self.content]


@dataclass(frozen=True)
class Loop:
    """`state` is what the caller carries. With a `prompt`, the first output scores each token as the next one."""

    state: Sequence[State]
    prompt: Sequence[int] = ()


def python_loop(loop: Loop, empty: str, call: Sequence[str]) -> list[str]:
    """`empty` makes a state from `shape` and `dtype`. `call` makes `outputs` and a new `state`."""
    lines = [""]
    if loop.state:
        lines.append("# For each state: its input, its output, and the shape and type of its zeros on the first call.")
        lines += ["STATE = [", *(f"    {(s.input, s.output, s.initial_shape, s.dtype)!r}," for s in loop.state), "]"]
        lines.append(f"state = {{name: {empty} for name, _, shape, dtype in STATE}}")
    if loop.prompt:
        lines.append(f"tokens = {list(loop.prompt)}  # the prompt, from the model's tokenizer")
    body = [
        f"count = {'len(tokens) - past' if loop.prompt else 1}",
        *call,
        "past += count",
    ]
    if loop.prompt:
        body.append("tokens.append(int(outputs[0].reshape(-1, outputs[0].shape[-1])[-1].argmax()))")
    lines += ["past = 0", f"for step in range({_STEPS}):", *(f"    {line}" for line in body)]
    return [*lines, "print(tokens)" if loop.prompt else PRINT_SHAPES]


def c_loop(loop: Loop, call: Sequence[str], scores: tuple[str, str, str]) -> list[str]:
    """`scores` are the first output as a pointer to floats, the number of its elements, and the length of a row."""
    data, size, width = scores
    body = [
        f"[[maybe_unused]] const int count = {'int(tokens.size()) - past' if loop.prompt else 1};",
        *call,
        "past += count;",
    ]
    lines = []
    if loop.prompt:
        lines.append(
            f"std::vector<int> tokens{{{', '.join(map(str, loop.prompt))}}};  // the prompt, from the tokenizer"
        )
        body += [
            f"const float* end = {data} + {size};",
            f"const float* scores = end - {width};",
            "tokens.push_back(int(std::max_element(scores, end) - scores));",
        ]
    lines += [f"for (int step = 0, past = 0; step < {_STEPS}; step++) {{", *(f"    {line}" for line in body), "}"]
    return [*lines, 'for (int token : tokens) std::cout << token << " ";'] if loop.prompt else lines

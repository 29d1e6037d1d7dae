"""Paddle Inference. A source runs on Paddle's plain kernels, without its graph optimisations."""

from __future__ import annotations

import json
from pathlib import Path
from typing import Any

from paddle import inference

from mconv.checker.runtimes.runner import Runner
from mconv.checker.specs import TIMED, Case, ModelFile
from mconv.files import paddle_programs
from mconv.files.paddle_programs import attributes_of, kind_of, results_of
from mconv.results.conversions import Port


def _attribute(name: str, kind: str, value: Any) -> dict[str, Any]:
    return {"AT": {"#": f"0.a_{kind}", "D": value}, "N": name}


class PaddleRunner(Runner):
    def __init__(self, model: ModelFile, scratch: Path) -> None:
        super().__init__(model, scratch)
        path, is_old = model.path, paddle_programs.is_old_program(model.path)
        if is_old and model.is_cut:
            paddle_programs.translate(path, scratch)
            path, is_old = scratch / paddle_programs.TRANSLATED, False
        if not is_old:  # Paddle takes only UTF-8, and goes by the suffix
            document, ops = paddle_programs.load_program(path)
            if model.is_cut:
                ops[:] = self._cut(ops)
            (path := scratch / "clean.json").write_text(json.dumps(document))
        config = inference.Config(str(path), str(model.weights) if model.weights.exists() else "")
        config.disable_glog_info()
        config.disable_mkldnn()
        config.switch_ir_optim(model.configuration == TIMED)
        self.predictor = inference.create_predictor(config)

    def _cut(self, ops: list[Any]) -> list[Any]:
        """All weights stay, as their file is read in one piece."""
        numbers = {name: number for number, name in paddle_programs.tensor_names(ops).items()}
        types = {result["%"]: result["TT"] for op in ops for result in results_of(op)}
        fetched = {attributes_of(op)["name"]: op["I"][0]["%"] for op in ops if kind_of(op) == "fetch"}
        new = iter(range(max(numbers.values()) + 1, 2**31))
        fed = {numbers[port.name]: next(new) for port in self.model.all_inputs}

        def port_op(kind: str, name: str, at: int, inputs: list[int], number: int, like: int) -> dict[str, Any]:
            stated = [_attribute("name", "str", name), _attribute("col", "i32", at)]
            return {
                "#": f"1.{kind}",
                "A": stated,
                "I": [{"%": each} for each in inputs],
                "O": [{"%": number, "TT": types[like]}],
                "OA": [],
            }

        ends = [fetched.get(name, numbers[name]) for name in self.model.all_outputs]
        kept = [
            port_op("fetch", name, at, [end], next(new), end)
            for at, (name, end) in enumerate(zip(self.model.all_outputs, ends))
        ]
        wanted = {*ends} - fed.keys()
        for op in reversed(ops):
            if kind_of(op) == "p" or any(result["%"] in wanted for result in results_of(op)):
                kept.insert(0, op)
                wanted.update(each["%"] for each in op.get("I", ()) if each["%"] not in fed)
        for each in (each for op in kept for each in op.get("I", ())):
            each["%"] = fed.get(each["%"], each["%"])
        starts = enumerate(zip(self.model.all_inputs, fed.items()))
        return [*(port_op("feed", port.name, at, [], number, old) for at, (port, (old, number)) in starts), *kept]

    def ports(self) -> tuple[list[Port], list[Port]]:
        """Paddle tells only their names."""
        return [], []

    def infer(self, inputs: Case) -> Case:
        for port, array in zip(self.model.all_inputs, inputs):
            self.predictor.get_input_handle(port.name).copy_from_cpu(array)
        self.predictor.run()
        names = self.model.all_outputs or self.predictor.get_output_names()
        return [self.predictor.get_output_handle(name).copy_to_cpu() for name in names]


load = PaddleRunner

"""Measures mconv against the floor and its peers, and prints the ratios as Markdown.

Usage: python run.py MODELS [--peers DIR] [--only SECTION...]

MODELS holds ir/NAME/model.xml and onnx/NAME/model.onnx, and may hold a manifest.json with the inputs of each.
"""

import argparse
import compileall
import itertools
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from measuring import Command, Failed, once, side_by_side

import cases
import mconv
from mconv.converters.registry import TARGETS

MCONV = Path(sys.executable).with_name("mconv")
INFERENCE = [sys.executable, Path(__file__).with_name("inference.py").resolve()]
FLOOR = (
    "import sys, shutil, numpy, click; from lxml import etree; etree.parse(sys.argv[1]); "
    "shutil.copyfile(sys.argv[2], 'floor.bin')"
)
SUFFIXES = {key: record.suffix for key, record in TARGETS.items()}
TINY_MODELS = 200
Rows = Iterator[tuple[object, ...]]


def converting(source: Path | str, target: str, *options: str) -> list[Command]:
    return [[MCONV, "convert", source, target, "--no-check", *options]]


class Bench:
    """Each section yields the heading of a table, and then its rows."""

    def __init__(self, models: Path, peers: Path | None, scratch: Path) -> None:
        self.scratch, self.peers = scratch, peers
        self.ir, self.onnx = (
            {path.parent.name: path for path in sorted(models.glob(pattern))}
            for pattern in ("ir/*/model.xml", "onnx/*/model.onnx")
        )
        manifest = models / "manifest.json"
        self.stated = (
            {entry["name"]: entry["inputs"] for entry in json.loads(manifest.read_text())} if manifest.exists() else {}
        )
        self.pnnx = next(peers.glob("lib/*/site-packages/pnnx/pnnx"), None) if peers else None

    def ports(self, name: str) -> list[dict]:
        if name in self.stated:
            return self.stated[name]
        found = mconv.inspect(self.onnx.get(name) or self.ir[name])
        return [
            {"name": port.name, "shape": found.flops_shapes[port.name], "dtype": port.dtype} for port in found.inputs
        ]

    def by_pnnx(self, name: str, source: str) -> Command:
        shapes = []
        for port in self.ports(name):
            shape = json.dumps(port["shape"]).replace(" ", "")
            shapes.append(f"{shape}i64" if "int" in port["dtype"] else shape)
        return [self.pnnx, source, f"inputshape={','.join(shapes)}", "fp16=0"]

    def linked(self, name: str) -> str:
        """pnnx writes beside its input."""
        (link := self.scratch / "peer.onnx").unlink(missing_ok=True)
        link.symlink_to(self.onnx[name])
        return link.name

    def floor(self) -> Rows:
        yield "IR model", "Baseline", "To ncnn", "Ratio", "To ONNX", "Ratio"
        for name, path in self.ir.items():
            floor = [[sys.executable, "-c", FLOOR, path, path.with_suffix(".bin")]]
            # In folders of their own, as mconv reads the models beside a file before it replaces that.
            costs = side_by_side(
                {"floor": floor, "ncnn": converting(path, "ncnn/m.param"), "onnx": converting(path, "onnx/m.onnx")},
                self.scratch,
                7,
            )
            row = [name, costs["floor"]]
            for to in ("ncnn", "onnx"):
                row += [costs[to], f"{costs[to].wall / costs['floor'].wall:.2f}"]
            yield tuple(row)

    def ir_peers(self) -> Rows:
        yield "IR model to ncnn", "onnxifier, then pnnx", "mconv", "Times as fast"
        if not self.pnnx:
            return
        for name in self.ir.keys() & {"resnet50"}:
            (self.scratch / "peer.onnx").unlink(missing_ok=True)
            chain = [[self.peers / "bin/onnxify", self.ir[name], "peer.onnx"], self.by_pnnx(name, "peer.onnx")]
            costs = side_by_side({"peers": chain, "mconv": converting(self.ir[name], "ncnn/m.param")}, self.scratch, 3)
            yield name, *costs.values(), f"{costs['peers'].wall / costs['mconv'].wall:.1f}"

    def onnx_peer(self) -> Rows:
        yield (
            "ONNX model to ncnn",
            "pnnx",
            "mconv",
            "Times as fast",
            "Layers: pnnx",
            "mconv",
            "Run time in ncnn ÷ pnnx's",
        )
        if not self.pnnx:
            return
        for name, path in self.onnx.items():
            contenders = {"pnnx": [self.by_pnnx(name, self.linked(name))], "mconv": converting(path, "m.param")}
            try:
                costs = side_by_side(contenders, self.scratch, 3)
            except Failed:
                yield name, "fails", once(contenders["mconv"], self.scratch), "-", "-", "-", "-"
                continue
            counts = [(self.scratch / graph).read_text().split()[1] for graph in ("peer.ncnn.param", "m.param")]
            ratio = self.run_time_ratio(name, "peer.ncnn.param", "m.param")
            yield name, *costs.values(), f"{costs['pnnx'].wall / costs['mconv'].wall:.1f}", *counts, ratio

    def run_time_ratio(self, name: str, *models: Path | str) -> str:
        command = [*INFERENCE, json.dumps(self.ports(name)), "12", *models]
        done = subprocess.run(command, cwd=self.scratch, capture_output=True, text=True)
        if done.returncode:
            return (done.stderr.strip().splitlines() or ["crashes"])[-1][:60]
        theirs, ours = json.loads(done.stdout)
        return f"{ours / theirs:.2f}"

    def onnx_speed(self) -> Rows:
        yield "IR model to ONNX", "Run time in onnxruntime ÷ that of PyTorch's export"
        for name in (name for name in self.ir if name in self.onnx):
            once(converting(self.ir[name], "m.onnx"), self.scratch)
            yield name, self.run_time_ratio(name, self.onnx[name], "m.onnx")

    def memory(self) -> Rows:
        yield "3 GiB of weights", "As they are", "To fp16"
        sources = {"onnx": cases.heavy(self.scratch / "heavy.onnx").name, "ncnn": "heavy.param", "ir": "heavy-ir.xml"}
        for source_format in ("ncnn", "ir"):
            once(converting("heavy.onnx", sources[source_format]), self.scratch)
        for (source_format, source), (to, suffix) in itertools.product(sources.items(), SUFFIXES.items()):
            costs = [
                once(converting(source, f"big{suffix}", "--precision", precision), self.scratch)
                for precision in ("keep", "fp16")
            ]
            yield f"{source_format} to {to}", *costs
            self._remove("big.*")
        yield (
            "ncnn to onnx, checked",
            mconv.convert(self.scratch / "heavy.param", self.scratch / "big.onnx").check.verdict,
            "-",
        )
        self._remove("big.*", "heavy*")

    def _remove(self, *patterns: str) -> None:
        for path in (path for pattern in patterns for path in self.scratch.glob(pattern)):
            path.unlink()

    def depth(self) -> Rows:
        yield "Route", "5,000 layers", "50,000 layers", "Ratio"
        for layers in (5000, 50000):
            cases.deep(self.scratch / f"{layers}-onnx.onnx", layers)
        for source, to in (("onnx", "ncnn"), ("ncnn", "ir"), ("ir", "onnx")):
            contenders = {
                n: converting(f"{n}-{source}{SUFFIXES[source]}", f"{n}-{to}{SUFFIXES[to]}") for n in ("5000", "50000")
            }
            few, many = side_by_side(contenders, self.scratch, 1).values()
            yield f"{source} to {to}", few, many, f"{many.wall / few.wall:.1f}"

    def start(self) -> Rows:
        yield "`import click`", "`mconv --help`", "Ratio"
        bare, own = side_by_side(
            {"click": [[sys.executable, "-c", "import click"]], "help": [[MCONV, "--help"]]}, self.scratch, 31
        ).values()
        yield f"{bare.wall * 1000:.0f} ms", f"{own.wall * 1000:.0f} ms", f"{own.wall / bare.wall:.2f}"

    def check(self) -> Rows:
        yield "IR model to ncnn", "Loading and running both", "What the check adds", "Ratio"
        for name in self.ir.keys() & {"resnet50"}:
            contenders = {
                "unchecked": converting(self.ir[name], "m.param"),
                "checked": [[MCONV, "convert", self.ir[name], "m.param"]],
                "both": [
                    [*INFERENCE, json.dumps(self.ports(name)), "0", model] for model in (self.ir[name], "m.param")
                ],
            }
            unchecked, checked, both = (cost.wall for cost in side_by_side(contenders, self.scratch, 5).values())
            yield name, f"{both:.2f} s", f"{checked - unchecked:.2f} s", f"{(checked - unchecked) / both:.2f}"

    def batch(self) -> Rows:
        yield "Checked batch to ncnn", "All", "CPU for each model"
        (folder := self.scratch / "tiny").mkdir()
        for number in range(TINY_MODELS):
            cases.deep(folder / f"{number}.onnx", 5)
        cost = once([[MCONV, "batch", "tiny", "--to", "ncnn", "--out", "tiny-ncnn"]], self.scratch)
        yield f"{TINY_MODELS} models of five layers", cost, f"{cost.cpu / TINY_MODELS:.2f} s"


SECTIONS = ("floor", "ir_peers", "onnx_peer", "onnx_speed", "memory", "depth", "start", "check", "batch")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--peers", type=Path, help="an environment that holds pnnx and onnxifier")
    parser.add_argument("--only", nargs="+", choices=SECTIONS, default=SECTIONS)
    arguments = parser.parse_args()
    peers = arguments.peers and arguments.peers.absolute()
    compileall.compile_dir(Path(mconv.__file__).parent, quiet=2)  # pip has compiled all that it installed
    print(f"{platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}")
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.models.resolve(), peers, Path(scratch))
        for section in arguments.only:
            for number, row in enumerate(getattr(bench, section)()):
                line = f"| {' | '.join(map(str, row))} |"
                print(line if number else f"\n{line}\n{'|---' * len(row)}|", flush=True)


if __name__ == "__main__":
    main()

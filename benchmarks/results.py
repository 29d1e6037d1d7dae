"""Compares the run time and size of converted models with those of their sources, and prints Markdown.

Usage: python results.py MODELS [--pnnx BINARY] [--each]

MODELS holds a manifest.json, which lists for each model its name, its format ("ir", "ncnn", "onnx" or "torch"),
its path as "model" and all its "inputs", each with a name, a shape, a dtype and a range. ncnn's shapes have no batch.
TorchScript files are loaded, so you must trust them. Source and results take turns in their own runtimes, on one
thread, and the best time of each counts.
"""

import argparse
import json
import multiprocessing
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from pathlib import Path
from statistics import geometric_mean

import numpy as np
from inference import best_times, load

import mconv

ROUTES = {"ONNX to ncnn": ("onnx", ".param"), "IR to ncnn": ("ir", ".param"), "IR to ONNX": ("ir", ".onnx")}
ROUTES |= {"ncnn to ONNX": ("ncnn", ".onnx"), "ONNX to ONNX": ("onnx", ".onnx"), "ONNX to IR": ("onnx", ".xml")}
ROUTES |= {"TorchScript to ncnn": ("torch", ".param")}
COLUMNS = ("time", "size", "pnnx")
# What a call from Python and the text of a graph cost at least. They are added to both sides of a ratio.
CALL_SECONDS, GRAPH_BYTES = 1e-4, 2**16
TURNS, TURN_SECONDS = 6, 0.1

Job = tuple[Path, list[np.ndarray]]


def sample(port: dict) -> np.ndarray:
    return np.asarray(np.random.default_rng(0).uniform(*port["range"], port["shape"]), port["dtype"])


def fitted(array: np.ndarray, port: mconv.Port) -> np.ndarray:
    """The array for an input of the target, which may lack the batch axis or have merged axes."""
    is_static = all(isinstance(size, int) for size in port.shape)
    return array.reshape(port.shape if is_static else array.shape[-len(port.shape) :]).astype(port.dtype)


def run_times(jobs: list[Job]) -> np.ndarray:
    """A turn has several runs, to warm the caches, and is short, so that a slow spell of the machine meets all."""
    runs = [load(str(path), arrays, threads=1) for path, arrays in jobs]
    return np.min([[best_times([run], TURN_SECONDS)[0] for run in runs] for _ in range(TURNS)], 0) + CALL_SECONDS


def apart(jobs: list[Job]) -> np.ndarray:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(run_times, jobs).result()


def by_pnnx(binary: str, source: Path, arrays: list[np.ndarray], folder: Path) -> Job | None:
    """None where pnnx gives no model that runs. Whether that is right is not checked."""
    (peer := folder / f"peer{source.suffix}").symlink_to(source)
    shapes = ",".join(f"{list(array.shape)}{array.dtype.kind}{8 * array.itemsize}".replace(" ", "") for array in arrays)
    command = [binary, peer.name, f"inputshape={shapes}", "fp16=0"]
    if subprocess.run(command, cwd=folder, capture_output=True).returncode:
        return None
    job = folder / "peer.ncnn.param", [array[0] if array.ndim > 1 else array for array in arrays]
    try:
        apart([job])
    except (SystemExit, BrokenProcessPool):
        return None
    return job


def ratios(source: Path, ports: list[dict], suffix: str, pnnx: str | None, folder: Path) -> dict[str, float]:
    batch = [1] if source.suffix == ".param" else []
    shapes = {port["name"]: batch + port["shape"] for port in ports if source.suffix in (".pt", ".param")}
    conversion = mconv.convert(source, folder / f"target{suffix}", input_shapes=shapes, trust_source=True, check=False)
    arrays = [sample(port) for port in ports]
    fed = [fitted(*pair) for pair in zip(arrays, conversion.inputs, strict=True)]
    peer = pnnx and by_pnnx(pnnx, source, arrays, folder)
    own, given, *peers = apart([(conversion.files[0], fed), (source, arrays), *([peer] if peer else [])])
    cost = conversion.cost
    found = {"time": own / given, "size": (cost.target_bytes + GRAPH_BYTES) / (cost.source_bytes + GRAPH_BYTES)}
    return found | ({"pnnx": own / peers[0]} if peers else {})


def summary(results: dict[str, dict[str, float]], column: str) -> str:
    values = {name: found[column] for name, found in results.items() if column in found}
    if not values:
        return "-"
    worst = max(values, key=values.get)
    return f"{geometric_mean(values.values()):.2f} of {len(values)}; {values[worst]:.2f} ({worst})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("--pnnx", help="the path of pnnx's binary")
    parser.add_argument("--each", action="store_true", help="print each model too")
    arguments = parser.parse_args()
    models = arguments.models.resolve()
    entries = [entry for entry in json.loads((models / "manifest.json").read_text()) if entry.get("inputs")]
    # pnnx does not read the first, and the second has no names for its blobs.
    entries = [entry for entry in entries if not entry["model"].endswith((".pt2", ".param.bin"))]
    print("| Route | Run time ÷ the source's | Size ÷ the source's | Run time ÷ pnnx's |\n|---|---|---|---|")
    for route, (source_format, suffix) in ROUTES.items():
        results = {}
        for entry in (entry for entry in entries if entry["format"] == source_format):
            pnnx = arguments.pnnx if suffix == ".param" and source_format != "ir" else None
            with tempfile.TemporaryDirectory() as folder:
                try:
                    results[entry["name"]] = ratios(
                        models / entry["model"], entry["inputs"], suffix, pnnx, Path(folder)
                    )
                except mconv.ModelError:
                    print(f"| {route}: {entry['name']} | refused | | |")
                    continue
            if arguments.each:
                found = results[entry["name"]]
                cells = (f"{found[column]:.2f} |" if column in found else "- |" for column in COLUMNS)
                print(f"| {route}: {entry['name']} |", *cells, flush=True)
        if results:
            print(f"| {route} |", *(f"{summary(results, column)} |" for column in COLUMNS), flush=True)


if __name__ == "__main__":
    main()

"""Converts seeded random models on every route, and judges the results in the real runtimes.

Exits 1 if a result is wrong, does not load or crashes, or if mconv raises anything but a refusal.
"""

import argparse
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path

os.environ |= {"OPENVINO_TELEMETRY_OPTOUT": "1", "ORT_DISABLE_TELEMETRY": "1", "MCONV_DEBUG": "1"}
os.environ |= {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
sys.path.append(str(Path(__file__).parents[1] / "tests"))


def show(seed, folder):
    from random_graphs.draft import as_text
    from random_graphs.judging import judge

    folder.mkdir(parents=True, exist_ok=True)
    outcomes = list(judge(seed, folder, lambda stage: None))
    for path in sorted(folder.glob("source.*")):
        if path.suffix in (".onnx", ".param"):
            print(as_text(path) if path.suffix == ".onnx" else path.read_text())
    for outcome in outcomes:
        print(*filter(None, outcome), sep=": ")
    return outcomes


def run(seeds, jobs):
    from random_graphs.running import NOT_REPEATED, run_seeds, summary

    began, outcomes, count = time.monotonic(), [], 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with suppress(KeyboardInterrupt):  # the summary then covers the graphs so far
        for seed, found in run_seeds(seeds, jobs):
            outcomes += found
            count += 1
            for each in (each for each in found if each.kind == "failed" or each.reason == NOT_REPEATED):
                print(f"seed {seed}, {each.route}: {each.reason}: {each.detail.strip().splitlines()[-1]}", flush=True)
    print(f"{count:,} graphs, {count / (time.monotonic() - began):.1f} a second\n{summary(outcomes)}")
    return outcomes


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1000, help="the number of graphs")
    parser.add_argument("--jobs", type=int, default=1, help="the number of worker processes")
    parser.add_argument(
        "--show", type=int, metavar="SEED", help="print one graph, and keep its files in build/fuzz/SEED"
    )
    args = parser.parse_args()
    if args.show is None:
        outcomes = run(range(args.first, args.first + args.count), args.jobs)
    else:
        outcomes = show(args.show, Path("build/fuzz", str(args.show)))
    return any(each.kind == "failed" for each in outcomes)


if __name__ == "__main__":
    sys.exit(main())

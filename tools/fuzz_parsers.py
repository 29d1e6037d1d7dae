"""Fuzzes one parser with atheris.

Usage: python tools/fuzz_parsers.py PARSER SECONDS FOLDER

FOLDER keeps the corpus between runs, and gets one input for each place at which an error escaped.
"""

import importlib
import os
import pkgutil
import sys
import tempfile
import traceback
from pathlib import Path

import atheris

os.environ["OPENVINO_TELEMETRY_OPTOUT"] = os.environ["ORT_DISABLE_TELEMETRY"] = "1"

with atheris.instrument_imports(include=["mconv"]):
    import mconv.converters

    for module in pkgutil.walk_packages(mconv.converters.__path__, "mconv.converters."):
        if module.name.split(".")[2] not in ("paddle", "torch"):
            importlib.import_module(module.name)

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from helpers.fuzzing import PARSERS


def main(name, seconds, folder):
    parser, corpus, scratch = PARSERS[name], Path(folder, name), Path(tempfile.mkdtemp(prefix="mconv-fuzz-"))
    corpus.mkdir(parents=True, exist_ok=True)
    for number, seed in enumerate(parser.seeds(scratch)):
        (corpus / f"seed{number}").write_bytes(seed)
    places = set()

    def feed(data):
        try:
            parser.feed(scratch, data)
        except Exception as error:
            frame = [frame for frame in traceback.extract_tb(error.__traceback__) if "mconv" in frame.filename][-1]
            if (place := f"{name}-{Path(frame.filename).stem}-{frame.lineno}-{type(error).__name__}") not in places:
                places.add(place)
                Path(folder, place).write_bytes(data)
                print(f"finding {place}: {str(error)[:200]}", flush=True)

    limits = [f"-max_total_time={seconds}", "-timeout=20", "-rss_limit_mb=2048", "-max_len=16384"]
    atheris.Setup([sys.argv[0], str(corpus), *limits, f"-artifact_prefix={Path(folder, name)}-"], feed)
    atheris.Fuzz()


if __name__ == "__main__":
    main(*sys.argv[1:])

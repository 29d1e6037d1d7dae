"""The child process. For each byte on its input it does the job in its folder, and leaves the result there."""

import os
import pickle
import pkgutil
import queue
import shutil
import sys
from pathlib import Path
from typing import BinaryIO

from mconv.checker.runtimes import memory
from mconv.checker.runtimes.process import DONE, MISSING_DEVICE, MISSING_RUNTIME, NOT_TRIED, REFUSED
from mconv.checker.runtimes.runner import MissingDevice, NothingToChange, Runner, open_runner
from mconv.checker.runtimes.table import PACKAGES
from mconv.support.children import end_with_parent


class _Jobs:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.runner: Runner | None = None

    def do_next(self) -> bytes:
        os.ftruncate(sys.stderr.fileno(), 0)  # the log is about one job
        working_folder, model, method, arguments = pickle.loads((self.folder / "job").read_bytes())
        os.chdir(working_folder)
        if not (model and self.runner and self.runner.take_over(model)):
            self.runner = None
            shutil.rmtree(self.folder / "scratch", ignore_errors=True)
            (self.folder / "scratch").mkdir()
        if not model:
            return DONE
        try:
            with memory.at_most(model.budget.bytes if model.budget and not model.device else None):
                self.runner = self.runner or open_runner(model, self.folder / "scratch")
                function = pkgutil.resolve_name(method) if ":" in method else getattr(type(self.runner), method)
                result = function(self.runner, *arguments)
            if method == "trace":  # which rebuilds the model
                self.runner = None
        except ImportError as error:
            is_absent = isinstance(error, ModuleNotFoundError) and error.name in PACKAGES
            advice = f"is not installed; run `pip install {error.name}`" if is_absent else f"does not start: {error}"
            print(" ".join(advice.split()), file=sys.stderr, flush=True)
            return MISSING_RUNTIME
        except MissingDevice as error:
            print(error, file=sys.stderr, flush=True)
            return MISSING_DEVICE
        except NothingToChange as error:
            print(error, file=sys.stderr, flush=True)
            return NOT_TRIED
        except Exception as error:
            self.runner = None  # a runtime may be left in any state
            said = "out of memory" if isinstance(error, MemoryError) else str(error) or repr(error)
            print(said, file=sys.stderr, flush=True)
            return REFUSED
        (self.folder / "result").write_bytes(pickle.dumps(result))
        return DONE


def main(folder: Path) -> None:
    requests: queue.SimpleQueue[bytes] = queue.SimpleQueue()

    def listen(stream: BinaryIO) -> None:
        while request := stream.read(1):
            requests.put(request)

    end_with_parent(listen)
    answers = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # what a runtime prints must not pass for an answer
    sys.modules["openvino.tools.ovc"] = None  # type: ignore[assignment]  # half of OpenVINO's import, with its telemetry
    jobs = _Jobs(folder)
    while requests.get():
        os.write(answers, jobs.do_next())


if __name__ == "__main__":
    main(Path(sys.argv[1]))

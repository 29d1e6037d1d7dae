"""The child process. It does the job in the folder that it is given, and leaves the result there."""

import os
import pickle
import sys
from pathlib import Path

from mconv.checker.process import MISSING_RUNTIME
from mconv.checker.runners import open_runner
from mconv.children import end_with_parent


def main(folder: Path) -> int:
    end_with_parent(lambda: os.read(0, 1))
    method, model, *arguments = pickle.loads((folder / "job").read_bytes())
    try:
        result = getattr(open_runner(model, folder), method)(*arguments)
    except ImportError as error:
        print(error.name, file=sys.stderr, flush=True)
        return MISSING_RUNTIME
    except Exception as error:
        print(str(error) or repr(error), file=sys.stderr, flush=True)
        return 1
    (folder / "result").write_bytes(pickle.dumps(result))
    return 0


if __name__ == "__main__":
    os._exit(main(Path(sys.argv[1])))  # the runtimes take long to tear down, and some crash at it

"""The child process. It does the job in the folder that it is given, and leaves the result there."""

import pickle
import sys
from pathlib import Path

from mconv.checker.process import MISSING_RUNTIME
from mconv.checker.runners import open_runner


def main(folder: Path) -> None:
    action, model, *arguments = pickle.loads((folder / "job").read_bytes())
    try:
        runner = open_runner(model, folder)
        result = runner.run(*arguments) if action == "run" else runner.ports()
    except ImportError:
        sys.exit(MISSING_RUNTIME)
    except Exception as error:
        sys.exit(str(error) or repr(error))
    (folder / "result").write_bytes(pickle.dumps(result))


if __name__ == "__main__":
    main(Path(sys.argv[1]))

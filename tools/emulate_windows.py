"""Sets up a stand-in for Windows on x86 Debian: `emulate_windows.py FOLDER` leaves FOLDER/python.

That is conda-forge's Python for Windows under Wine, with the Windows wheels of mconv's dependencies, and mconv from
this checkout. Only Wine is installed on the system. It needs micromamba.
"""

import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from emulate_devices import install_system_packages, run

CHECKOUT = Path(__file__).resolve().parents[1]
PYTHON = "3.11"
# pip goes by this machine when it reads the conditions of a dependency, and so misses those of Windows.
ONLY_ON_WINDOWS = ["colorama"]
# Later releases need a library for random numbers that Wine 8 lacks.
ONLY_UNDER_WINE = ["rpds-py<0.19"]
# Wine's own copies lack functions that the runtimes call, and its debugger would wait for a click after a crash.
LIBRARIES = "ucrtbase,msvcp140,vcruntime140,vcomp140=n,b;winedbg.exe=d"


def install_wheels(site: Path) -> None:
    """mconv's own wheel gives its version and its dependencies. Its code comes from the checkout."""
    pip = [sys.executable, "-m", "pip", "--quiet"]
    with tempfile.TemporaryDirectory() as folder:
        run(*pip, "wheel", "--no-deps", "--wheel-dir", folder, CHECKOUT)
        (wheel,) = Path(folder).glob("*.whl")
        target = ["--target", site, "--platform", "win_amd64", "--python-version", PYTHON, "--only-binary", ":all:"]
        run(*pip, "install", "--upgrade", *target, f"{wheel}[test]", *ONLY_ON_WINDOWS, *ONLY_UNDER_WINE)


def main(folder: Path) -> None:
    prefix, wrapper = folder / "env", folder / "python"
    install_system_packages(["wine", "wine64"])
    if not (prefix / "python.exe").exists():
        options = ["--yes", "--quiet", "--prefix", prefix, "--platform", "win-64", "--channel", "conda-forge"]
        run("micromamba", "create", *options, f"python={PYTHON}")
    install_wheels(prefix / "Lib" / "site-packages")
    variables = {
        "WINEPREFIX": folder / "wine",
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": LIBRARIES,
        "WINEPATH": f"{prefix};{prefix / 'Library' / 'bin'}",
        "PYTHONPATH": CHECKOUT / "src",
    }
    command = ["env", *(f"{name}={value}" for name, value in variables.items()), "wine", str(prefix / "python.exe")]
    wrapper.write_text(f'#!/bin/sh\nexec {shlex.join(command)} "$@"\n')
    wrapper.chmod(0o755)
    # Under Wine, Python starts only with pipes or a console for its streams.
    subprocess.run([wrapper, "-m", "mconv", "--version"], check=True, input=b"", capture_output=True)
    print(f"ready: {wrapper} -m mconv")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        main(Path(sys.argv[1]).resolve())
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{error}\nThis needs Debian 12 or later on x86, micromamba, and the right to install packages.")

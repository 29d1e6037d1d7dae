"""Sets up stand-ins for a phone on x86 Debian: `emulate_devices.py FOLDER` leaves FOLDER/arm-python.

ARM is Debian's arm64 Python under qemu, with the same numpy and ncnn as this environment has. Vulkan is
Mesa's software driver. Only qemu and that driver are installed on the system.
"""

import os
import shlex
import subprocess
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

SYSTEM_PACKAGES = ["qemu-user", "mesa-vulkan-drivers", "libvulkan1"]
ARM_PACKAGES = ["python3-minimal", "libpython3-stdlib", "libstdc++6"]
# A common core that computes in fp16.
ARM_CPU = "cortex-a76"


def run(*command: object) -> None:
    subprocess.run([str(part) for part in command], check=True)


def install_system_packages(packages: list[str]) -> None:
    query = subprocess.run(["dpkg", "--status", *packages], capture_output=True)
    if query.returncode:
        as_root = [] if os.geteuid() == 0 else ["sudo"]
        run(*as_root, "apt-get", "update", "--quiet=2")
        run(*as_root, "apt-get", "install", "--yes", "--quiet=2", "--no-install-recommends", *packages)


def unpack_arm_python(root: Path) -> Path:
    """apt resolves the packages against an empty list of installed ones, so the system's own list stays as it is."""
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        scratch.chmod(0o755)  # apt downloads as another user
        for folder in ("lists/partial", "archives/partial"):
            (scratch / folder).mkdir(parents=True)
        (scratch / "installed").touch()
        settings = {
            "APT::Architecture": "arm64",
            "APT::Architectures": "arm64",
            "Dir::Cache": scratch,
            "Dir::State::Lists": scratch / "lists",
            "Dir::State::status": scratch / "installed",
        }
        apt = ["apt-get", "--quiet=2", *(f"--option={key}={value}" for key, value in settings.items())]
        run(*apt, "update")
        run(*apt, "install", "--yes", "--download-only", "--no-install-recommends", *ARM_PACKAGES)
        for package in (scratch / "archives").glob("*.deb"):
            run("dpkg-deb", "--extract", package, root)
    return (root / "usr/bin/python3").resolve()


def install_wheels(site: Path, python_version: str) -> None:
    wheels = [f"{name}=={version(name)}" for name in ("numpy", "ncnn")]
    target = ["--target", site, "--platform", "manylinux_2_28_aarch64", "--python-version", python_version]
    run(sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--no-deps", *target, *wheels)


def main(folder: Path) -> None:
    root, site, wrapper = folder / "arm64", folder / "site", folder / "arm-python"
    root.mkdir(parents=True, exist_ok=True)
    install_system_packages(SYSTEM_PACKAGES)
    python = unpack_arm_python(root)
    install_wheels(site, python.name.removeprefix("python"))
    variables = [f"PYTHONHOME={root / 'usr'}", f"PYTHONPATH={site}", "LD_LIBRARY_PATH="]
    command = shlex.join(["env", *variables, "qemu-aarch64", "-cpu", ARM_CPU, "-L", str(root), str(python)])
    wrapper.write_text(f'#!/bin/sh\nexec {command} "$@"\n')
    wrapper.chmod(0o755)
    run(wrapper, "-c", "import ncnn, sys; sys.exit(not ncnn.cpu_support_arm_asimdhp())")
    print(f"ready: --device vulkan, and --device arm --device-python {wrapper}")


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    try:
        main(Path(sys.argv[1]).resolve())
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"{error}\nThis needs Debian 12 or later on x86, and the right to install packages.")

"""Install each runtime into `.cache`, and return the command that runs a file in it."""

import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path

from tools.environments import create_venv, find_program, run_command

_DIRECTORY = Path(".cache", "portability").absolute()
_SCRIPT = Path(__file__).with_name("run_model.py")
_NEOVERSE_N1 = """Features\t: fp asimd fphp asimdhp asimdrdm asimddp
CPU implementer\t: 0x41
CPU architecture: 8
CPU variant\t: 0x3
CPU part\t: 0xd0c
CPU revision\t: 1
"""

os.environ |= {"CI": "true", "ORT_DISABLE_TELEMETRY": "1"}  # OpenVINO's telemetry reads CI.


def _set_up_venv(name: str, runner: str, *packages: str) -> list[object]:
    _DIRECTORY.mkdir(parents=True, exist_ok=True)
    if not (python := _DIRECTORY / name / "bin" / "python").exists():
        create_venv(_DIRECTORY / name, "--no-deps", "numpy", *packages)
    return [python, _SCRIPT, runner]


def _set_up_aarch64() -> list[object]:
    """Emulate conda-forge's Python for aarch64, with onnxruntime's wheel for it."""
    prefix, version = _DIRECTORY / "aarch64", "{}.{}".format(*sys.version_info)
    site_directory = prefix / "lib" / f"python{version}" / "site-packages"
    if not (site_directory / "onnxruntime").exists():
        _DIRECTORY.mkdir(parents=True, exist_ok=True)
        packages = f"python={version}", "libstdcxx", "sysroot_linux-aarch64>=2.28"
        options = "--yes", "--no-pyc", "-c", "conda-forge", "--platform", "linux-aarch64"
        run_command(
            _DIRECTORY, find_program("micromamba"), "create", *options, "-p", prefix, *packages
        )
        options = "--python-platform", "aarch64-manylinux_2_28", "--python", sys.executable
        uv_install = find_program("uv"), "pip", "install", "--target", site_directory
        run_command(_DIRECTORY, *uv_install, *options, "onnxruntime")
    sysroot = prefix / "aarch64-conda-linux-gnu" / "sysroot"
    # onnxruntime crashes on the host's description of an x86 processor, so the sysroot has its own.
    (sysroot / "proc").mkdir(exist_ok=True)
    cores = (f"processor\t: {index}\n{_NEOVERSE_N1}\n" for index in range(os.cpu_count() or 1))
    (sysroot / "proc" / "cpuinfo").write_text("".join(cores))
    emulator = [find_program("qemu-aarch64"), "-cpu", "neoverse-n1", "-L", sysroot]
    emulator += ["-E", f"LD_LIBRARY_PATH={prefix / 'lib'}"]
    return [*emulator, prefix / "bin" / "python", _SCRIPT, "onnxruntime"]


RUNTIMES: dict[str, Callable[[], list[object]]] = {
    "opencv4": partial(_set_up_venv, "opencv4", "opencv", "opencv-python-headless==4.*"),
    "opencv5": partial(_set_up_venv, "opencv5", "opencv", "opencv-python-headless==5.*"),
    "openvino": partial(_set_up_venv, "openvino", "openvino", "openvino"),
    "aarch64": _set_up_aarch64,
}

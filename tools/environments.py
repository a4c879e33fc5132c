"""Run programs in Python and npm environments other than that of cnnx."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path


def find_program(name: str) -> str:
    return shutil.which(name) or sys.exit(f"{name} is not on the PATH. Install it.")


def run_command(directory: Path, *command: object, **variables: str) -> str:
    environment = {k: v for k, v in os.environ.items() if k != "PYTHONPATH"} | variables
    arguments = list(map(str, command))
    process = subprocess.run(
        arguments, cwd=directory, env=environment, capture_output=True, text=True
    )
    if process.returncode:
        sys.exit(f"{arguments[0]} failed:\n{process.stdout}{process.stderr}")
    return process.stdout.strip()


def create_venv(path: Path, *packages: str, base: str = sys.executable) -> Path:
    python, uv = path / "bin" / "python", find_program("uv")
    run_command(path.parent, uv, "venv", "--python", base, path)
    run_command(path.parent, uv, "pip", "install", "--python", python, *packages)
    return python


def install_npm_packages(directory: Path, *packages: str) -> str:
    """Return the version of the first of `packages`."""
    flags = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]
    run_command(directory, find_program("npm"), "install", *flags, *packages)
    manifest = directory / "node_modules" / packages[0] / "package.json"
    return json.loads(manifest.read_bytes())["version"]

"""Helpers that tests in several directories share."""

import subprocess
import sys
from collections import Counter
from pathlib import Path

import onnx
import onnxruntime as ort

ROOT = Path(__file__).resolve().parents[1]


def run_onnxruntime(path, *arrays):
    """Return a file's outputs on onnxruntime alone, as an application would compute them."""
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    names = [spec.name for spec in session.get_inputs()]
    return session.run(None, dict(zip(names, arrays, strict=True)))


def count_file_ops(path):
    return Counter(node.op_type for node in onnx.load(path).graph.node)


def run_cli_subprocess(*arguments, cwd=None):
    """Run the command in a subprocess. One that imports TensorFlow takes seconds."""
    command = [sys.executable, "-m", "cnnx", *map(str, arguments)]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)

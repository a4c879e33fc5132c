import json
import subprocess
import sys

import numpy as np

from tests.model_builders import save_small_cnn

# Runs commands in turn, and prints the packages that were loaded after each.
SCRIPT = """
import contextlib, io, json, sys
from cnnx.cli import app
for arguments in sys.argv[1:]:
    with contextlib.redirect_stdout(io.StringIO()):
        assert not app(arguments.split(), standalone_mode=False), arguments
    print(json.dumps(sorted({name.split(".")[0] for name in sys.modules})))
"""
TENSORFLOW = {"tensorflow", "keras", "tf_keras", "tf2onnx"}
EXPORTER = TENSORFLOW | {"onnx", "onnx_ir", "onnxscript"}
NOT_LOADED_BY = {
    "--help": EXPORTER | {"numpy", "onnxruntime"},
    "run m.onnx x.npy --top 1": EXPORTER | {"PIL"},
    "run m.onnx x.npy --provider reference": TENSORFLOW,
    "inspect m.onnx": TENSORFLOW,
    "bench m.onnx --seconds 0.001": TENSORFLOW,
    "verify m.onnx": TENSORFLOW,
    "optimize m.onnx -o fast.onnx": TENSORFLOW,
    "quantize m.onnx -o half.onnx --data x.npy --to fp16 --allow-slower --max-drop 100": TENSORFLOW,
}


def test_onnx_commands_import_only_required_packages(tmp_path):
    save_small_cnn(tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", np.random.default_rng(0).normal(size=(64, 3, 32, 32)))
    command = [sys.executable, "-c", SCRIPT, *NOT_LOADED_BY]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    lines = result.stdout.splitlines()
    for (arguments, forbidden), line in zip(NOT_LOADED_BY.items(), lines, strict=True):
        assert not forbidden & set(json.loads(line)), arguments

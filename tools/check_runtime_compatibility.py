"""Run saved models on the installed onnxruntime, which is this script's only dependency.

The case tools write the models and their test data with --keep DIRECTORY. To test an old release:

    uv run --no-project --python 3.13 --with onnxruntime==1.20.1 \\
        tools/check_runtime_compatibility.py DIRECTORY
"""

import os
import sys
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
import onnxruntime as ort


def check_model(path: Path) -> None:
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    arrays = np.load(path.with_suffix(".npz"))
    results = session.run(None, {spec.name: arrays[spec.name] for spec in session.get_inputs()})
    for index, result in enumerate(results):
        expected = arrays[f"arr_{index}"]
        # Float16 outputs can differ by one rounding step.
        tolerance = {"float16": 2e-3, "float32": 1e-4, "float64": 1e-4}.get(expected.dtype.name, 0)
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
        np.testing.assert_allclose(result, expected, 0, tolerance * float(scale), strict=True)


def main(directory: str) -> None:
    ort.set_default_logger_severity(4)
    paths, failure_count = sorted(Path(directory).rglob("*.onnx")), 0
    for path in paths:
        try:
            check_model(path)
        except Exception as error:
            failure_count += 1
            print(f"{path}: {' '.join(str(error).split())[:300]}", flush=True)
    match_count = len(paths) - failure_count
    print(f"{match_count} of {len(paths)} files agree on onnxruntime {ort.__version__}.")
    sys.exit(bool(failure_count) or not paths)


if __name__ == "__main__":
    main(*sys.argv[1:])

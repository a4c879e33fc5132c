"""Compare an unverified export with its model, independently of cnnx's verification."""

import importlib
from pathlib import Path
from typing import NamedTuple
from unittest import mock

import numpy as np
import onnxruntime as ort
import tensorflow as tf

import cnnx
from cnnx.api.verified_write import write_verified_model
from tools.architecture_sweep.calibration import call_model, generate_inputs


class OutputComparison(NamedTuple):
    """Both values are maxima over the outputs, relative to each output's maximum magnitude."""

    relative_error: float  # onnxruntime against the model.
    input_sensitivity: float  # One sample against another. Near 0, the comparison proves little.


def compare_unverified_export(model, path: Path) -> OutputComparison:
    """Export `model` to `path` without verification, and run both on a batch of two samples."""
    export_module = importlib.import_module("cnnx.api.export")
    with mock.patch.object(export_module, "write_verified_model", _write_unverified_model):
        cnnx.export(model, path)
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    inputs = generate_inputs(model, batch_size=2, seed=2)
    feeds = _order_values(inputs, [value.name for value in session.get_inputs()])
    output_names = [value.name for value in session.get_outputs()]
    expected_outputs = _order_values(call_model(model, inputs), output_names)
    errors, sensitivities = [], []
    for name, actual in zip(output_names, session.run(None, feeds), strict=True):
        expected = np.asarray(expected_outputs[name], np.float64)
        np.testing.assert_equal(actual.shape, expected.shape, f"The shape of output {name!r}")
        scale = np.abs(expected).max() or 1.0
        errors.append(np.abs(actual - expected).max() / scale)
        sensitivities.append(np.abs(expected[0] - expected[-1]).max() / scale)
    return OutputComparison(np.max(errors), np.max(sensitivities))


def _write_unverified_model(model, path, verify, progress):
    return write_verified_model(model, path, lambda _: mock.MagicMock(passed=True), progress)


def _order_values(values, names: list[str]) -> dict:
    """Map `names` to the tensors in `values`: by key if the keys match, and otherwise by index."""
    if isinstance(values, dict) and set(values) == set(names):
        return values
    return dict(zip(names, tf.nest.flatten(values), strict=True))

import subprocess

import keras
import numpy as np
import pytest

import cnnx
from tools.architecture_sweep import __main__ as sweep
from tools.architecture_sweep import calibration, comparison
from tools.architecture_sweep.results import Outcome, Result, Run, append_result, read_results
from tools.architecture_sweep.worker import measure_export


@pytest.fixture
def model():
    keras.utils.set_random_seed(0)
    image = keras.Input((8, 8, 3))
    x = keras.layers.BatchNormalization(gamma_initializer="zeros")(keras.layers.Conv2D(4, 3)(image))
    model = keras.Model(image, x)
    calibration.calibrate_weights(model)
    return model


def test_calibration_sets_gains_and_statistics(model):
    (batch_norm,) = calibration.list_batch_norms(model)
    features = model.layers[1](*calibration.generate_inputs(model, 8, seed=1).values())
    assert batch_norm.gamma.numpy().min() >= 0.5
    np.testing.assert_allclose(batch_norm.moving_variance, np.var(features, (0, 1, 2)), rtol=1e-4)


def test_classifies_verification_outcomes(model, tmp_path, monkeypatch):
    path = tmp_path / "model.onnx"
    result = measure_export(model, path)
    assert (result.outcome, result.batch_norm_count, result.layer_count) == (Outcome.VERIFIED, 1, 2)
    monkeypatch.setattr(cnnx.Report, "passed", False)
    assert measure_export(model, path).outcome is Outcome.FALSE_POSITIVE
    monkeypatch.setattr(
        comparison, "call_model", lambda *args: 1.001 * calibration.call_model(*args)
    )
    result = measure_export(model, path)
    assert (result.outcome, result.relative_error) == (Outcome.MISMATCH, "1.0e-03")


def test_resumes_and_continues_after_worker_crash(tmp_path, monkeypatch):
    path, worker_runs = tmp_path / "results.tsv", []

    def run_crashing_worker(command, env):
        """Complete the first run in `command`, then terminate."""
        worker_runs.append(command[5])
        append_result(path, Run("keras_tcn", *command[5].split(":")), Result(Outcome.VERIFIED))
        return subprocess.CompletedProcess(command, -11)

    append_result(path, Run("keras_tcn", "causal_tcn", "default"), Result(Outcome.VERIFIED))
    monkeypatch.setattr(subprocess, "run", run_crashing_worker)
    monkeypatch.setattr("sys.argv", ["sweep", "keras_tcn", "--results", str(path)])
    with pytest.raises(SystemExit) as exit_info:
        sweep.main()
    assert exit_info.value.code == 1
    assert worker_runs == ["causal_tcn:calibrated", "noncausal_tcn:calibrated"]
    outcomes = [row["outcome"] for row in read_results(path).values()]
    assert outcomes == ["verified", "verified", "crashed", "verified"]

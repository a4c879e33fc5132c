"""The commands on a file with state, whose output is the running total of its inputs."""

import json

import numpy as np
import pytest

import cnnx
from tests.model_builders import run_cli, run_cli_json, save_text_model

DATA = np.arange(12, dtype="float32").reshape(6, 2)


def save_accumulator(directory, batch=1, output="next_total"):
    rows = batch if isinstance(batch, int) else 1
    x, state = f"float[{batch}, 2]", f"float[{rows}, 2]"
    entries = [{"input": "total", "output": output, "initial": 10}]
    return save_text_model(
        directory / "accumulator.onnx",
        f"({x} x, {state} total) => ({x} y, {state} next_total)",
        "y = Add(x, total) next_total = Identity(y)",
        {"cnnx.state": json.dumps(entries)},
    )


def test_session_is_stateless(tmp_path):
    session = cnnx.Session(save_accumulator(tmp_path))
    feeds = {"x": DATA[:1]} | session.get_initial_state()
    assert [session.run(feeds)["next_total"].tolist() for _ in range(2)] == [[[10, 11]]] * 2


@pytest.mark.parametrize("provider", ["cpu", "reference"])
@pytest.mark.parametrize("batch", [1, "N"])
def test_run_carries_state_between_samples(tmp_path, provider, batch):
    outputs = cnnx.run(save_accumulator(tmp_path, batch), DATA, provider=provider, batch=4)
    np.testing.assert_equal(outputs, {"y": 10 + DATA.cumsum(0)})


@pytest.mark.parametrize("shape", [(6, 2), (3, 2, 2)])
def test_static_batch_is_parallel_streams(tmp_path, shape):
    expected = 10 + DATA.reshape(3, 2, 2).cumsum(0).reshape(shape)
    outputs = cnnx.run(save_accumulator(tmp_path, 2), DATA.reshape(shape))
    np.testing.assert_array_equal(outputs["y"], expected, strict=True)


def test_rejects_partial_batch(tmp_path):
    with pytest.raises(cnnx.CnnxError, match="multiple of 2 rows"):
        cnnx.run(save_accumulator(tmp_path, 2), DATA[:5])


def test_each_iteration_starts_from_the_initial_state(tmp_path):
    stream = cnnx.Stream(save_accumulator(tmp_path), DATA)
    assert [next(iter(stream)).outputs["y"].tolist() for _ in range(2)] == [[[10, 11]]] * 2


def test_rejects_unknown_state_output(tmp_path):
    with pytest.raises(cnnx.CnnxError, match="no output 'missing'"):
        cnnx.run(save_accumulator(tmp_path, output="missing"), DATA)


@pytest.mark.parametrize("data", [None, DATA])
def test_bench_supplies_the_state(tmp_path, data):
    (timing,) = cnnx.bench(save_accumulator(tmp_path), data=data, seconds=0.01).files
    assert timing.shapes == {"x": (1, 2), "total": (1, 2)}


def test_inspect_lists_the_state(tmp_path):
    path = save_accumulator(tmp_path)
    assert run_cli_json("inspect", path)["state"] == {"total": "next_total"}
    assert "next_total feeds total" in run_cli("inspect", path).stdout


def test_optimize_keeps_the_state(tmp_path, out):
    cnnx.optimize(save_accumulator(tmp_path), out)
    np.testing.assert_equal(cnnx.run(out, DATA), {"y": 10 + DATA.cumsum(0)})


def test_quantize_rejects_state(tmp_path, out):
    with pytest.raises(cnnx.CnnxError, match="carries state between calls"):
        cnnx.quantize(save_accumulator(tmp_path), out, DATA)
    assert not out.exists()

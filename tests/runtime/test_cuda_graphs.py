"""The capture and replay of CUDA graphs, on a mock GPU."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cnnx
from cnnx.runtime.cuda_graphs import CALLS_BEFORE_CAPTURE, MAX_GRAPHS
from tests.model_builders import save_text_model

CALL_COUNT = 3 * CALLS_BEFORE_CAPTURE


@pytest.fixture
def model(tmp_path):
    return save_text_model(tmp_path / "m.onnx", "(float[N, 2] x) => (float[N, 2] y)", "y = Neg(x)")


def run_calls(session, batch_size=1, offset=0):
    """Check the outputs after all calls, so that a reused buffer would be detected."""
    inputs = [np.full((batch_size, 2), offset + i, "float32") for i in range(CALL_COUNT)]
    outputs = [session.run({"x": x})["y"] for x in inputs]
    np.testing.assert_array_equal(outputs, np.negative(inputs))


def test_recurring_shape_is_captured_once(mock_cuda, model):
    run_calls(session := cnnx.Session(model, "cuda"))
    counts = [mock_cuda.events.count(event) for event in ("launch", "capture", "replay")]
    assert counts == [CALLS_BEFORE_CAPTURE, 1, CALL_COUNT - CALLS_BEFORE_CAPTURE + 1]
    assert session.notes == []


def test_graph_count_is_bounded(mock_cuda, model):
    session = cnnx.Session(model, "cuda")
    for batch_size in range(1, 2 * MAX_GRAPHS):
        run_calls(session, batch_size)
    assert mock_cuda.events.count("capture") == MAX_GRAPHS


def test_concurrent_threads_get_their_own_outputs(mock_cuda, model):
    session = cnnx.Session(model, "cuda")
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda index: run_calls(session, 1 + index % 2, 100 * index), range(32)))
    assert (mock_cuda.events.count("capture"), session.notes) == (2, [])


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ({"has_stale_replays": True}, "differed from an ordinary run"),
        ({"capture_error": "operation not permitted"}, "capture failed: operation not permitted"),
    ],
)
def test_faulty_graph_is_rejected_once_and_reported(mock_cuda, model, fault, reason):
    vars(mock_cuda).update(fault)
    run_calls(session := cnnx.Session(model, "cuda"))
    assert reason in session.notes[0]
    assert [mock_cuda.events.count(event) for event in ("start", "launch")] == [2, CALL_COUNT]


@pytest.mark.parametrize(
    "body",
    [
        "a = NonZero(x) b = Cast<to=1>(a) y = ReduceSum(b)",
        "y = RandomUniformLike(x)",
        "a = Cast<to=7>(x) y = Expand(x, a)",
        "c = Cast<to=9>(x) y = If(c) <then_branch = t() => (float[1] a) { a = Neg(x) }, "
        "else_branch = e() => (float[1] b) { b = Abs(x) }>",
    ],
)
def test_data_dependent_launches_are_not_captured(mock_cuda, tmp_path, body):
    path = save_text_model(tmp_path / "m.onnx", "(float[1] x) => (float[] y)", body)
    session = cnnx.Session(path, "cuda")
    for _ in range(CALL_COUNT):
        session.run({"x": [1]})
    assert mock_cuda.events.count("start") == 1


def test_graphs_can_be_disabled(mock_cuda, model):
    run_calls(cnnx.Session(model, "cuda", cuda_graphs=False))
    assert "capture" not in mock_cuda.events


@pytest.mark.parametrize(
    ("cuda_graphs", "expected"),
    [(True, [("synchronize_inputs",), "replay"]), (False, ["run", ("synchronize_outputs",)])],
)
def test_bound_call_stays_on_the_device(mock_cuda, model, cuda_graphs, expected):
    call = cnnx.Session(model, "cuda", cuda_graphs=cuda_graphs).bind({"x": np.ones((1, 2))})
    mock_cuda.events.clear()
    call()
    assert mock_cuda.events == expected

import json
import threading

import numpy as np
import pytest
from PIL import Image

import cnnx
from cnnx.data import Samples
from cnnx.metadata_keys import PIXEL_SCALE_KEY
from cnnx.runtime import Session, pipeline
from cnnx.tensor_spec import TensorSpec
from tests.model_builders import save_identity_model, save_text_model

TIMEOUT = 30
IMAGE_COUNT = 40
UNSCALED = {PIXEL_SCALE_KEY: "0..255"}


@pytest.fixture
def directory(tmp_path):
    """Images whose pixels equal their index."""
    (path := tmp_path / "images").mkdir()
    for index in range(IMAGE_COUNT):
        Image.new("L", (8, 8), index).save(path / f"{index:02}.png")
    return path


@pytest.fixture
def session_threads(monkeypatch):
    """The `threads` of each session that `cnnx.run` creates."""
    counts = []

    def create_session(model, provider, threads, **options):
        counts.append(threads)
        return Session(model, provider, threads, **options)

    monkeypatch.setattr("cnnx.api.run.Session", create_session)
    return counts


def _match_input(data, shape, dtype="float32"):
    spec = TensorSpec("x", np.dtype(dtype), shape)
    return Samples.from_data(data).replace_pixel_scale("0..255").match_inputs([spec])


def test_streams_run_concurrently_and_keep_order(directory):
    barrier = threading.Barrier(4, timeout=TIMEOUT)

    def run(feeds):
        barrier.wait()
        return feeds["x"].max()

    feeds = _match_input(directory, ("N", 8, 8, 1))
    results = pipeline.run_batches(run, feeds, pipeline.split_indices(IMAGE_COUNT, 1), 4)
    assert [(i.item(), y) for i, y in results] == [(i, i) for i in range(IMAGE_COUNT)]


def test_one_stream_runs_on_calling_thread_while_next_batch_decodes(directory, monkeypatch):
    feeds = _match_input(directory, ("N", 8, 8, 1))
    is_last_read, read_batch = threading.Event(), type(feeds).read_batch

    def record_read(self, indices):
        if indices[-1] == IMAGE_COUNT - 1:
            is_last_read.set()
        return read_batch(self, indices)

    def run(_):
        assert is_last_read.wait(TIMEOUT)
        return threading.current_thread()

    monkeypatch.setattr(type(feeds), "read_batch", record_read)
    results = pipeline.run_batches(run, feeds, pipeline.split_indices(IMAGE_COUNT, 20), threads=2)
    assert [thread for _, thread in results] == [threading.current_thread()] * 2


@pytest.mark.parametrize(
    ("shape", "dtype", "provider", "expected"),
    [
        ((64, 32, 32, 3), "float32", "cpu", 8),
        ((64, 32, 32, 3), "float32", "cuda", 1),
        ((31, 32, 32, 3), "float32", "cpu", 1),
        ((64, 1024, 1024, 3), "float32", "cpu", 1),
        ((64, 10), "float32", "cpu", 1),
        ((64, 1024), "int64", "cpu", 1),
    ],
)
def test_selects_streams_for_many_medium_samples(shape, dtype, provider, expected):
    feeds = _match_input(np.broadcast_to(np.zeros((), dtype), shape), ("N", *shape[1:]), dtype)
    assert pipeline.select_stream_count(feeds, provider, threads=8) == expected


@pytest.mark.parametrize("batch", ["N", "1", "3"])
def test_streams_skip_unreadable_images_in_order(tmp_path, directory, session_threads, batch):
    for name in ("00.png", "17.png", "39.png"):
        (directory / name).write_bytes(b"corrupt")
    model = save_identity_model(tmp_path, f"{batch}, 8, 8, 1", metadata=UNSCALED)
    stream = cnnx.Stream(model, directory, threads=3)
    actual = stream.join([results.outputs for results in stream])["y"]
    assert actual[:, 0, 0, 0].tolist() == [*range(1, 17), *range(18, 39)]
    assert [reason.split(".png")[0][-2:] for reason in stream.skipped] == ["00", "17", "39"]
    assert session_threads == [1]


def _save_lookup_model(directory, table_size):
    """The model fails on a pixel of at least `table_size`."""
    signature = "(uint8[N, 8, 8, 1] x) => (float[N, 8, 8, 1] y)"
    body = "i = Cast<to = 7>(x)\ny = Gather(table, i)"
    table = np.arange(table_size, dtype=np.float32)
    return save_text_model(directory / "lookup.onnx", signature, body, table=table)


@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("index", [0, 21])
def test_model_failure_on_one_image_loses_no_other_result(tmp_path, directory, threads, index):
    Image.new("L", (8, 8), 255).save(directory / f"{index:02}.png")
    with pytest.warns(UserWarning, match=rf"Cannot run the image .*{index:02}.png. onnxruntime"):
        actual = cnnx.run(_save_lookup_model(tmp_path, IMAGE_COUNT), directory, threads=threads)
    assert actual["y"][:, 0, 0, 0].tolist() == [i for i in range(IMAGE_COUNT) if i != index]
    assert actual["y"].shape == (IMAGE_COUNT - 1, 8, 8, 1)


def test_model_failure_on_every_image_is_an_error(tmp_path, directory):
    (directory / "00.png").unlink()
    with pytest.raises(cnnx.CnnxError, match=r"^onnxruntime failed"):
        cnnx.run(_save_lookup_model(tmp_path, 1), directory, threads=2)


def test_dependent_samples_run_in_one_multithreaded_call(tmp_path, session_threads):
    signature = "(float[T, 600] x) => (float[T, 600] y)"
    model = save_text_model(tmp_path / "m.onnx", signature, "y = CumSum(x, k)", k=np.int64(0))
    data = np.random.default_rng(0).integers(1, 9, (32, 600)).astype(np.float32)
    np.testing.assert_array_equal(cnnx.run(model, data, threads=2)["y"], data.cumsum(0))
    assert session_threads[-1] == 2


def test_stateful_model_runs_images_sequentially(tmp_path, directory, session_threads):
    image = "float[1, 8, 8, 1]"
    state = json.dumps([{"input": "total", "output": "next_total", "initial": 0}])
    model = save_text_model(
        tmp_path / "m.onnx",
        f"({image} x, {image} total) => ({image} y, {image} next_total)",
        "y = Add(x, total) next_total = Identity(y)",
        {"cnnx.state": state} | UNSCALED,
    )
    actual = cnnx.run(model, directory, threads=4)["y"]
    np.testing.assert_array_equal(actual[:, 0, 0, 0], np.arange(IMAGE_COUNT).cumsum())
    assert session_threads[-1] == 4

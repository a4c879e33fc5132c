from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cnnx
from cnnx.errors import ModelLoadError
from tests.helpers import run_onnxruntime
from tests.model_builders import save_identity_model, save_small_cnn, save_text_model


def test_concurrent_runs_return_independent_outputs(tmp_path):
    path, rng = save_small_cnn(tmp_path / "m.onnx"), np.random.default_rng(0)
    batches = [rng.normal(size=(1 + n % 5, 3, 32, 32)).astype("float32") for n in range(16)]
    session = cnnx.Session(path, threads=1)
    expected = [session.run({"x": batch})["y"].copy() for batch in batches]
    np.testing.assert_allclose(expected[0], run_onnxruntime(path, batches[0])[0], rtol=1e-5)

    def run_batch(index):
        with pytest.raises(cnnx.CnnxError, match=rf"shape \[{index + 1}\]"):
            session.run({"x": np.zeros(index + 1)})
        return session.run({"x": batches[index % 16]})["y"]

    with ThreadPoolExecutor(8) as pool:
        for index, actual in enumerate(list(pool.map(run_batch, range(320)))):
            np.testing.assert_array_equal(actual, expected[index % 16])


def test_converts_other_dtypes_and_lists(tmp_path):
    session = cnnx.Session(save_identity_model(tmp_path, "N, 2").read_bytes())
    for data in ([[1, 2]], np.array([[1.0, 2.0]]), np.array([[1, 2]], np.uint8)):
        np.testing.assert_array_equal(
            session.run({"x": data})["y"], np.float32([[1, 2]]), strict=True
        )


@pytest.mark.parametrize(
    ("feeds", "message"),
    [
        ({"z": [[1, 2]]}, r"x: float32\[N, 2\], not \['z'\]"),
        (np.zeros((1, 2)), "not ndarray"),
        ({"x": np.zeros((1, 3))}, r"x: float32\[N, 2\] does not accept an array of shape \[1, 3\]"),
        ({"x": [[1, 2], [3]]}, "not a rectangular array"),
    ],
)
def test_rejects_invalid_feeds(tmp_path, feeds, message):
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.Session(save_identity_model(tmp_path, "N, 2")).run(feeds)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"threads": 0}, "`threads` must be"),
        ({"tf32": True}, "provider='cuda'"),
        ({"provider": "CPUExecutionProvider"}, "must be cpu or cuda"),
        ({"optimization": "most"}, "optimization must be"),
    ],
)
def test_rejects_invalid_options(tmp_path, options, message):
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.Session(save_identity_model(tmp_path, "N, 2"), **options)


@pytest.mark.parametrize(
    ("content", "message"),
    [(b"", "is empty"), (b"PK\x03\x04 a zip", "Pass an ONNX file"), (None, "Check the path")],
)
def test_rejects_invalid_model_file(tmp_path, content, message):
    if content is not None:
        (tmp_path / "m.onnx").write_bytes(content)
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.Session(tmp_path / "m.onnx")


def test_only_load_failure_raises_model_load_error(tmp_path):
    path = save_text_model(tmp_path / "m.onnx", "(float[2] x) => (float[2] y)", "y = Erfc(x)")
    with pytest.raises(ModelLoadError, match="Erfc"):
        cnnx.Session(path)
    with pytest.raises(cnnx.CnnxError) as error_info:
        cnnx.Session(path, threads=0)
    assert not isinstance(error_info.value, ModelLoadError)

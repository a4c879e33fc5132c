import numpy as np
import pytest

import cnnx
from cnnx.runtime import ProviderError, check_provider
from cnnx.runtime.cuda_graphs import CALLS_BEFORE_CAPTURE
from tests.model_builders import save_small_cnn, save_text_model

pytestmark = pytest.mark.gpu


@pytest.fixture
def model(tmp_path):
    try:
        check_provider("cuda")
    except ProviderError as error:
        pytest.skip(str(error).splitlines()[0])
    return save_small_cnn(tmp_path / "m.onnx")


def test_cuda_computes_in_full_float32_precision(model):
    feeds = {"x": np.random.default_rng(0).normal(size=(5, 3, 32, 32)).astype("float32")}
    session, expected = cnnx.Session(model, "cuda"), cnnx.reference.run(model, feeds)["y"]
    assert session.cpu_nodes == []
    np.testing.assert_allclose(session.run(feeds)["y"], expected, atol=1e-5 * abs(expected).max())


def test_verify_passes_on_cuda(model):
    assert cnnx.verify(model, provider="cuda").passed


def test_bench_profiles_layers_on_cuda(model):
    (file,) = cnnx.bench(model, provider="cuda", seconds=0.05).files
    assert "wide" in [layer.name for layer in file.layers]


def test_reports_op_without_cuda_kernel(model):
    signature = "(float[N, 3, 3] x) => (float[N] y)"
    save_text_model(model, signature, '["square/MatMul"] a = MatMul(x, x) ["last/Det"] y = Det(a)')
    assert cnnx.Session(model, "cuda").cpu_nodes == [("last/Det", "Det")]


def test_graph_replay_follows_new_inputs(model):
    session, rng = cnnx.Session(model, "cuda"), np.random.default_rng(0)
    for _ in range(2 * CALLS_BEFORE_CAPTURE):
        feeds = {"x": rng.normal(size=(1, 3, 32, 32)).astype("float32")}
        expected = cnnx.reference.run(model, feeds)["y"]
        np.testing.assert_allclose(
            session.run(feeds)["y"], expected, atol=1e-5 * abs(expected).max()
        )
    assert session.notes == []


def test_tuned_and_fp16_files_verify_on_cuda(model, tmp_path):
    tuned, fp16 = tmp_path / "tuned.onnx", tmp_path / "fp16.onnx"
    assert cnnx.optimize(model, tuned, tune=True, target="cuda").passed
    samples = np.random.default_rng(0).normal(size=(4, 3, 32, 32)).astype("float32")
    assert cnnx.quantize(tuned, fp16, samples, max_drop=100, to="fp16", allow_slower=True).speedup
    assert cnnx.verify(fp16, provider="cuda").passed

"""The CUDA session configuration and its failure modes, on a mock GPU."""

import os
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest

import cnnx
from cnnx.runtime import ProviderError, providers
from cnnx.runtime.providers import CPU, CUDA, TENSORRT
from tests.model_builders import run_cli, save_small_cnn, save_text_model


@pytest.fixture
def model(tmp_path):
    return save_small_cnn(tmp_path / "m.onnx")


@pytest.mark.skipif(CUDA in ort.get_available_providers(), reason="needs the CPU wheel")
@pytest.mark.parametrize("name", ["run", "bench", "verify"])
def test_commands_do_not_fall_back_to_cpu(tmp_path, model, name):
    np.save(tmp_path / "x.npy", np.zeros((1, 3, 32, 32)))
    result = run_cli(name, model, *[tmp_path / "x.npy"] * (name == "run"), "--provider", "cuda")
    assert (result.exit_code, result.stdout) == (2, "")
    assert "CUDA" in result.stderr


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"built": [CPU]}, 'built for the CPU only(?s:.*)install "onnxruntime-gpu'),
        ({"wheels": {"onnxruntime", "onnxruntime-gpu"}}, "both installed(?s:.*)uninstall"),
        ({"driver": None}, "no NVIDIA driver is installed.*nvidia-smi"),
        ({"driver": 100}, r"finds no usable GPU .*error 100"),
        ({"started": [CPU]}, r"libcublas.so.13(?s:.*)onnxruntime-gpu\[cuda,cudnn\]"),
        ({"error": "cuda_call.cc:123 CUDA failure 2: out of memory"}, "CUDA failure 2: out of"),
        ({"has_cudnn": False}, r"requires cuDNN 9(?s:.*)onnxruntime-gpu\[cuda,cudnn\]"),
        ({"gpu_ops": [], "cpu_ops": ["Det"]}, "No node has a CUDA kernel"),
    ],
)
def test_cuda_error_states_cause_and_remedy(mock_cuda, model, fault, message):
    vars(mock_cuda).update(fault)
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.Session(model, "cuda")


def test_incomplete_installation_reports_reinstall_command(tmp_path, monkeypatch):
    (record := tmp_path / "onnxruntime_gpu-1.0.dist-info").mkdir()
    (record / "METADATA").write_text("Name: onnxruntime-gpu")
    empty_package = SimpleNamespace(__file__=None, __path__=[tmp_path / "onnxruntime"])
    monkeypatch.setattr(providers, "ort", empty_package)
    uncached = providers._list_installed_wheels.__wrapped__
    monkeypatch.setattr(providers, "_list_installed_wheels", uncached)
    with pytest.raises(cnnx.CnnxError, match=r'files are missing(?s:.*)install "onnxruntime-gpu'):
        providers.check_installation()


def test_rejects_cuda_on_macos(model, monkeypatch):
    monkeypatch.setattr(sys, "platform", "darwin")
    with pytest.raises(cnnx.CnnxError, match="does not exist for macOS"):
        cnnx.Session(model, "cuda")


@pytest.mark.parametrize(
    ("config", "installer"),
    [("home = /usr\nuv = 0.9\n", "uv pip"), ("home = /usr\n", "python -m pip")],
)
def test_install_command_matches_environment(tmp_path, monkeypatch, config, installer):
    (tmp_path / "pyvenv.cfg").write_text(config)
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    assert f'{installer} install "onnxruntime-gpu[cuda,cudnn]"' in str(
        providers.build_cuda_error("no")
    )


@pytest.mark.parametrize(("keywords", "tf32"), [({}, "0"), ({"tf32": True}, "1")])
def test_preloads_libraries_and_disables_tf32_by_default(mock_cuda, model, keywords, tf32):
    cnnx.Session(model, "cuda", **keywords)
    assert mock_cuda.events == ["preload", "start"]
    assert [name for name, _ in mock_cuda.requested] == [CUDA, CPU]
    assert mock_cuda.requested[0][1]["use_tf32"] == tf32
    assert mock_cuda.options == {"enable_fallback": False}


def test_reports_cpu_fallback_nodes(mock_cuda, model, tmp_path):
    assert cnnx.Session(model, "cuda").notes == []
    mock_cuda.cpu_ops = ["Det", "Shape"]
    np.save(tmp_path / "x.npy", np.zeros((1, 3, 32, 32)))
    result = run_cli("run", model, tmp_path / "x.npy", "--provider", "cuda")
    assert "2 nodes fell back from the GPU to the CPU: Det, Shape" in result.stdout


def test_verify_uses_requested_provider(mock_cuda, model):
    assert cnnx.verify(model, provider="cuda").passed
    assert mock_cuda.requested[0][0] == CUDA


@pytest.mark.parametrize(
    ("error", "message"),
    [
        ("Conv node: cuDNN is unavailable or disabled", "requires cuDNN 9"),
        ("cuda_call.cc:1 CUDA failure 2: out of memory", "CUDA failure 2(?s:.*)nvidia-smi"),
    ],
)
@pytest.mark.parametrize("command", ["run", "bench", "verify"])
def test_device_failure_is_not_attributed_to_inputs(mock_cuda, model, command, error, message):
    mock_cuda.run_error = error
    arguments = [np.zeros((1, 3, 32, 32), "float32")] * (command == "run")
    with pytest.raises(ProviderError, match=f"^Cannot run on CUDA.*{message}"):
        getattr(cnnx, command)(model, *arguments, provider="cuda")


def test_dense_model_needs_no_cudnn(mock_cuda, tmp_path):
    mock_cuda.has_cudnn = False
    path = save_text_model(tmp_path / "m.onnx", "(float[2] x) => (float[2] y)", "y = Relu(x)")
    assert cnnx.Session(path, "cuda").run({"x": [-1, 2]})["y"].tolist() == [0, 2]


def test_float16_conv_keeps_tensor_cores(mock_cuda, model, out):
    samples = np.random.default_rng(0).normal(size=(4, 3, 32, 32)).astype("float32")
    report = cnnx.quantize(model, out, samples, max_drop=100, to="fp16", allow_slower=True)
    assert report.speedup and not any("simulated" in note for note in report.notes)
    cnnx.Session(out, "cuda")
    assert mock_cuda.requested[0][1]["use_tf32"] == "1"


def test_tensorrt_precedes_cuda_and_reports_its_fallback(mock_cuda, model):
    mock_cuda.tensorrt_ops, mock_cuda.gpu_ops = ["Conv"], ["Gemm"]
    (note,) = cnnx.Session(model, "tensorrt").notes
    assert [name for name, _ in mock_cuda.requested] == [TENSORRT, CUDA, CPU]
    assert note.startswith("1 node fell back from TensorRT to CUDA: Gemm")
    assert os.environ["NVIDIA_TF32_OVERRIDE"] == "0"


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"built": [CUDA, CPU]}, "TensorRT: the installed onnxruntime is built without it"),
        ({"started": [CUDA, CPU]}, "TensorRT: a library failed to load .*libnvinfer"),
        ({"tensorrt_ops": []}, "No node has a TensorRT kernel"),
    ],
)
def test_tensorrt_does_not_fall_back_silently(mock_cuda, model, fault, message):
    vars(mock_cuda).update(fault)
    with pytest.raises(ProviderError, match=message):
        cnnx.Session(model, "tensorrt")


def test_stream_pads_the_last_batch(mock_cuda, model):
    x = np.random.default_rng(0).normal(size=(11, 3, 32, 32)).astype("float32")
    stream = cnnx.Stream(model, x, provider="cuda", batch=4)
    mock_cuda.batch_sizes.clear()
    actual = stream.join([batch.outputs for batch in stream])["y"]
    assert mock_cuda.batch_sizes == [4, 4, 4]
    np.testing.assert_allclose(actual, cnnx.Session(model).run({"x": x})["y"], 1e-4, 1e-4)

"""Tuning of the CUDA provider's options, on a mock GPU with a simulated clock."""

from types import SimpleNamespace

import pytest

import cnnx
from cnnx.runtime import latency
from tests.model_builders import run_cli, save_small_cnn, save_text_model


@pytest.fixture
def model(tmp_path):
    return save_small_cnn(tmp_path / "m.onnx")


def test_fastest_correct_options_are_recorded_and_applied(mock_cuda, model, out, monkeypatch):
    clock = [0.0]

    def advance_clock(options, outputs):
        """NHWC is faster. The fused bias is faster still, but wrong."""
        is_nhwc, is_fused = (options[key] == "1" for key in ("prefer_nhwc", "fuse_conv_bias"))
        clock[0] += 0.016 / 2 ** (is_nhwc + is_fused)
        return [y + is_fused for y in outputs]

    mock_cuda.on_run = advance_clock
    mock_time = SimpleNamespace(perf_counter=lambda: clock[0], monotonic=lambda: 0)
    monkeypatch.setattr(latency, "time", mock_time)
    report = cnnx.optimize(model, out, tune=True, target="cuda")
    assert "2.00x faster on CUDA, batch 1: prefer_nhwc=1" in report.notes[0]
    expected = {"use_tf32": "0", "prefer_nhwc": "1", "fuse_conv_bias": "0"}
    expected["cudnn_conv_algo_search"] = "HEURISTIC"
    cnnx.Session(out, "cuda")
    assert mock_cuda.requested[0][1] == cnnx.inspect(out).cuda_options == expected
    assert f"providers=[('CUDAExecutionProvider', {expected})]" in run_cli("inspect", out).stdout


def test_file_cannot_set_other_provider_options(mock_cuda, tmp_path):
    metadata = {"cnnx.cuda_options": '{"user_compute_stream": "1234"}'}
    path = save_text_model(tmp_path / "m.onnx", "(float[1] x) => (float[1] y)", metadata=metadata)
    cnnx.Session(path, "cuda")
    assert "user_compute_stream" not in mock_cuda.requested[0][1]


def test_tuning_requires_the_targets_hardware(mock_cuda, model, out):
    mock_cuda.driver = None
    for target, message in [
        ("cuda", "no NVIDIA driver"),
        ("web", "do not apply to the target web"),
    ]:
        with pytest.raises(cnnx.CnnxError, match=message):
            cnnx.optimize(model, out, tune=True, target=target)
    assert not out.exists()

"""Create an onnxruntime session, and translate onnxruntime's exceptions."""

import re
from pathlib import Path

import onnxruntime as ort

from cnnx.errors import ModelLoadError, summarize_error
from cnnx.file_io import PathLike, read_file_header
from cnnx.runtime import providers
from cnnx.runtime.provider_options import ProviderList


def create_ort_session(
    model: PathLike | bytes, selected: ProviderList, options: ort.SessionOptions
) -> ort.InferenceSession:
    if not isinstance(model, bytes):
        read_file_header(Path(model))
    ort.disable_telemetry_events()  # onnxruntime may have been imported before cnnx.
    try:
        session = ort.InferenceSession(model, options, providers=selected, enable_fallback=False)
    except Exception as error:
        if len(selected) > 1:
            providers.raise_device_error(error)
        name = "the file" if isinstance(model, bytes) else model
        advice = " Pass an ONNX file, as `cnnx export` writes." if "rotobuf" in str(error) else ""
        reason = summarize_ort_error(error)
        raise ModelLoadError(f"onnxruntime cannot load {name}: {reason}{advice}") from error
    # onnxruntime only logs a provider that fails to load, regardless of `enable_fallback`.
    for name, _ in reversed(selected[:-1]):
        if name not in session.get_providers():
            raise providers.diagnose_load_failure(name)
    return session


def summarize_ort_error(error: Exception) -> str:
    """Summarize an onnxruntime error without its error code and C++ source location."""
    message = re.sub(r"^Load model from .*? failed:", "", str(error).split(" : ", 3)[-1])
    return summarize_error(Exception(re.sub(r"\S+\.(cc|h):\d+ .*?\) (const )?", "", message)))

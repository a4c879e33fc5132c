"""Select an execution provider, and diagnose CUDA failures instead of falling back to the CPU."""

import ctypes
import functools
import importlib
import io
import re
import sys
from contextlib import redirect_stdout, suppress
from pathlib import Path

import onnxruntime as ort

from cnnx.errors import ProviderError, summarize_error
from cnnx.options import Provider, parse_choice
from cnnx.runtime.provider_options import PROVIDER_NAMES

CPU, CUDA, TENSORRT = (PROVIDER_NAMES[provider] for provider in Provider)
_DEVICE_ERROR = re.compile(r"(CUDA|CUDNN|CUBLAS) failure|Failed to load library", re.IGNORECASE)
_GPU_WHEEL = '"onnxruntime-gpu[cuda,cudnn]"'
_CUDA_VERSION = getattr(ort, "cuda_version", None) or "12 or later"
_IS_WINDOWS = sys.platform == "win32"


def check_provider(name: str) -> Provider:
    """Return the provider, or raise a `ProviderError` that says how to make it available."""
    if (provider := parse_choice(Provider, "provider", name)) is Provider.CPU:
        return provider
    if sys.platform == "darwin":
        raise ProviderError("CUDA does not exist for macOS. Use the provider cpu.")
    if {"onnxruntime", "onnxruntime-gpu"} <= _list_installed_wheels():
        raise build_cuda_error("onnxruntime and onnxruntime-gpu are both installed")
    if CUDA not in ort.get_available_providers():
        raise build_cuda_error("the installed onnxruntime is built for the CPU only")
    if message := _diagnose_driver():
        raise ProviderError(
            f"Cannot run on CUDA: {message}. Install NVIDIA's driver for CUDA {_CUDA_VERSION} "
            "and check that `nvidia-smi` lists a GPU, or use the provider cpu."
        )
    _preload_libraries()
    if provider is Provider.TENSORRT:
        if TENSORRT not in ort.get_available_providers():
            raise _build_tensorrt_error("the installed onnxruntime is built without it")
        with suppress(ImportError):  # NVIDIA's pip package loads its libraries on import.
            importlib.import_module("tensorrt_libs")
    return provider


def select_provider(preferred: Provider) -> Provider:
    """Return `preferred` if it is available, or else the CPU. The caller must report the latter."""
    try:
        return check_provider(preferred)
    except ProviderError:
        return Provider.CPU


def check_cudnn() -> None:
    """onnxruntime starts without cuDNN, and then fails in the first Conv."""
    try:
        ctypes.CDLL("cudnn64_9.dll" if _IS_WINDOWS else "libcudnn.so.9", winmode=0)
    except OSError as error:
        raise build_cuda_error(f"the model requires cuDNN 9, which is missing ({error})") from None


def raise_device_error(error: Exception) -> None:
    """Raise a `ProviderError` if the cause of onnxruntime's `error` is the GPU or its libraries."""
    if "cuDNN is unavailable" in str(error):
        raise build_cuda_error("the model requires cuDNN 9, which is missing") from None
    # cuDNN and cuBLAS report invalid shapes with these two statuses.
    is_shape_error = re.search("STATUS_(BAD_PARAM|INVALID_VALUE)", str(error))
    if (match := _DEVICE_ERROR.search(str(error))) and not is_shape_error:
        reason = summarize_error(Exception(str(error)[match.start() :]))
        raise ProviderError(
            f"Cannot run on CUDA: {reason}\nCheck that `nvidia-smi` shows a GPU with free "
            "memory and a supported driver version, or use the provider cpu."
        ) from None


def check_installation() -> None:
    """Detect missing files: uninstalling the CPU or GPU wheel deletes most of the other."""
    if not hasattr(ort, "InferenceSession"):
        wheel = _GPU_WHEEL if "onnxruntime-gpu" in _list_installed_wheels() else "onnxruntime"
        raise _build_install_error("onnxruntime's files are missing. Reinstall it:", wheel)


def build_cuda_error(reason: str) -> ProviderError:
    message = f"Cannot run on CUDA: {reason}. Install the GPU build alone, with its libraries:"
    return _build_install_error(message, _GPU_WHEEL)


def _build_install_error(message: str, wheel: str) -> ProviderError:
    config_path = Path(sys.prefix, "pyvenv.cfg")
    is_uv = config_path.is_file() and b"\nuv = " in config_path.read_bytes()
    pip, yes = ("uv pip", "") if is_uv else ("python -m pip", " -y")
    steps = [f"{pip} uninstall{yes} onnxruntime onnxruntime-gpu", f"{pip} install {wheel}"]
    if is_uv and wheel == _GPU_WHEEL:
        steps += [
            'In a uv project, which would undo that, put exclude-dependencies = ["onnxruntime"] '
            "under [tool.uv] in pyproject.toml, and run:",
            f"uv add {wheel} --reinstall-package onnxruntime-gpu",
        ]
    return ProviderError("\n  ".join([message, *steps]))


def _build_tensorrt_error(reason: str) -> ProviderError:
    return ProviderError(
        f"Cannot run on TensorRT: {reason}. Install {_GPU_WHEEL} and TensorRT 10 "
        '(the package "tensorrt<11"), or use the provider cuda.'
    )


def diagnose_load_failure(provider_name: str) -> ProviderError:
    """Return why a GPU provider failed to load, which onnxruntime only logs."""
    directory = Path(ort.__file__).parent / "capi"
    pattern = "onnxruntime_providers_{}.dll" if _IS_WINDOWS else "libonnxruntime_providers_{}.so"
    is_cuda = provider_name == CUDA
    reason = f"the provider failed to initialize; it requires CUDA {_CUDA_VERSION} and cuDNN 9"
    try:
        ctypes.CDLL(str(directory / pattern.format("shared")), ctypes.RTLD_GLOBAL)
        ctypes.CDLL(str(directory / pattern.format("cuda" if is_cuda else "tensorrt")))
    except OSError as error:
        reason = f"a library failed to load ({error})"
    return build_cuda_error(reason) if is_cuda else _build_tensorrt_error(reason)


@functools.cache  # The function reads the metadata of every installed package.
def _list_installed_wheels() -> set[str]:
    from importlib.metadata import distributions  # Slow to import, and needed for CUDA only.

    wheels = distributions(path=[str(Path(directory).parent) for directory in ort.__path__])
    return {(wheel.metadata["Name"] or "").lower().replace("_", "-") for wheel in wheels}


def _diagnose_driver() -> str | None:
    try:
        driver = ctypes.CDLL("nvcuda.dll" if _IS_WINDOWS else "libcuda.so.1")
    except OSError:
        return "no NVIDIA driver is installed"
    if status := driver.cuInit(0):
        return f"the NVIDIA driver finds no usable GPU (CUDA error {status})"
    return None


@functools.cache
def _preload_libraries() -> None:
    """Load the libraries in NVIDIA's pip packages, which the system loader does not search."""
    with redirect_stdout(io.StringIO()):  # `diagnose_load_failure` reports the printed failures.
        ort.preload_dlls()

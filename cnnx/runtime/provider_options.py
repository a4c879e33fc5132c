"""The options of onnxruntime's providers: the defaults, and those that tuning records in a file."""

import itertools
import json
from collections.abc import Mapping

from cnnx.metadata_keys import CUDA_OPTIONS_KEY
from cnnx.options import Provider

type ProviderList = list[tuple[str, dict[str, str]]]

PROVIDER_NAMES = {
    Provider.CPU: "CPUExecutionProvider",
    Provider.CUDA: "CUDAExecutionProvider",
    Provider.TENSORRT: "TensorrtExecutionProvider",
}
# The first value is the default. HEURISTIC and EXHAUSTIVE are cuDNN's heuristic modes A and B.
_TUNABLE_OPTIONS = {
    "prefer_nhwc": ("0", "1"),
    "fuse_conv_bias": ("0", "1"),
    "cudnn_conv_algo_search": ("HEURISTIC", "EXHAUSTIVE"),
}


def list_tunable_options() -> list[dict[str, str]]:
    """Return every combination of the tunable CUDA options, starting with the default."""
    combinations = itertools.product(*_TUNABLE_OPTIONS.values())
    return [dict(zip(_TUNABLE_OPTIONS, values, strict=True)) for values in combinations]


def get_cuda_options(metadata: Mapping[str, str], tf32: bool) -> dict[str, str]:
    """Ignore recorded options that tuning cannot produce, since the file is not trusted."""
    candidates = list_tunable_options()
    recorded = (c for c in candidates if json.dumps(c) == metadata.get(CUDA_OPTIONS_KEY))
    return {"use_tf32": str(int(tf32)), **next(recorded, candidates[0])}


def build_provider_list(
    provider: Provider, metadata: Mapping[str, str], tf32: bool, has_float16_conv: bool
) -> ProviderList:
    """List the providers by priority. The later ones run the nodes that the first cannot."""
    # Without TF32, cuDNN excludes the tensor cores for float16 too.
    options = {
        Provider.TENSORRT: {"trt_fp16_enable": str(has_float16_conv)},
        Provider.CUDA: get_cuda_options(metadata, tf32 or has_float16_conv),
        Provider.CPU: {},
    }
    selected = itertools.dropwhile(lambda candidate: candidate is not provider, options)
    return [(PROVIDER_NAMES[candidate], options[candidate]) for candidate in selected]

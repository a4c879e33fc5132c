"""Wrap an onnxruntime session, with inputs and outputs by name and errors as `CnnxError`."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnxruntime as ort

from cnnx.data.dtype_conversion import convert_dtype
from cnnx.errors import CnnxError, ProviderError
from cnnx.file_io import PathLike
from cnnx.messages import format_option
from cnnx.options import Provider, check_range
from cnnx.runtime import providers
from cnnx.runtime.ort_loading import create_ort_session, summarize_ort_error
from cnnx.runtime.shape_check import ShapeChecker
from cnnx.state import create_initial_state, parse_state
from cnnx.tensor_spec import Arrays, TensorSpec

if TYPE_CHECKING:
    from cnnx.runtime.gpu_executor import GpuExecutor

providers.check_installation()

MAX_THREADS = 1024
_DTYPES = {"float": "float32", "double": "float64", "string": "object"}
_FATAL_ONLY = 4
_LEVELS = {
    "disabled": ort.GraphOptimizationLevel.ORT_DISABLE_ALL,
    "basic": ort.GraphOptimizationLevel.ORT_ENABLE_BASIC,
    "extended": ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED,
    "all": ort.GraphOptimizationLevel.ORT_ENABLE_ALL,
}


class Session:
    """A loaded ONNX model that any number of threads can run concurrently.

    `provider` is "cpu", "cuda" or "tensorrt"; an unavailable one raises an error. `threads=None`
    uses all cores. `tf32` trades precision for speed on a GPU. `cuda_graphs` replays a CUDA graph
    for input shapes that recur. `optimization` is onnxruntime's level: "disabled", "basic",
    "extended" or "all". `options` is the `SessionOptions` object to extend. `inputs`, `outputs`
    and `metadata` describe the model. `cpu_nodes` has the name and op type of each node that falls
    back from the GPU to the CPU.
    """

    def __init__(
        self,
        model: PathLike | bytes,
        provider: str = "cpu",
        threads: int | None = None,
        *,
        tf32: bool = False,
        cuda_graphs: bool = True,
        optimization: str = "all",
        options: ort.SessionOptions | None = None,
    ):
        check_range("threads", threads, 1, MAX_THREADS)
        if tf32 and provider == Provider.CPU:
            raise CnnxError(f"TF32 requires a GPU. Pass {format_option('provider', 'cuda')}.")
        if optimization not in _LEVELS:
            raise CnnxError(f"optimization must be one of {list(_LEVELS)}, not {optimization!r}.")
        options = options or ort.SessionOptions()
        if optimization != "all":
            options.graph_optimization_level = _LEVELS[optimization]
        options.log_severity_level = _FATAL_ONLY  # Every failure also raises an exception.
        if threads:
            options.intra_op_num_threads = threads
        self.provider = providers.check_provider(provider)
        self._gpu: GpuExecutor | None = None
        if self.provider is Provider.CPU:
            self._session = create_ort_session(model, [(providers.CPU, {})], options)
        else:
            from cnnx.runtime import gpu_executor  # It imports onnx.

            self._gpu = gpu_executor.GpuExecutor(model, self.provider, options, tf32, cuda_graphs)
            self._session = self._gpu.session
        self.inputs = tuple(map(_to_spec, self._session.get_inputs()))
        self.outputs = tuple(map(_to_spec, self._session.get_outputs()))
        self.metadata: dict[str, str] = self._session.get_modelmeta().custom_metadata_map
        self.cpu_nodes = self._gpu.cpu_nodes if self._gpu else []
        content = model if isinstance(model, bytes) else Path(model).absolute()
        self.check_shapes = ShapeChecker(content, self.inputs, self.outputs).check_feeds
        self._input_names = {spec.name for spec in self.inputs}
        self._output_names = [spec.name for spec in self.outputs]

    @property
    def notes(self) -> list[str]:
        """Warnings about nodes that leave the provider, and about a rejected CUDA graph."""
        return self._gpu.notes if self._gpu else []

    def run(self, feeds: Mapping[str, Any]) -> Arrays:
        """Return all outputs by name. Inputs are converted to the model's dtypes if lossless."""
        arrays = self._convert_feeds(feeds)
        self.check_shapes(arrays)
        try:
            if self._gpu:
                return self._gpu.run(arrays)
            results = self._session.run(self._output_names, arrays)
        except ProviderError:
            raise
        except Exception as error:  # onnxruntime's exceptions have no common base class.
            raise CnnxError(self._describe_failure(arrays, error)) from error
        return dict(zip(self._output_names, results, strict=True))

    def get_initial_state(self) -> Arrays:
        """Return the state inputs of the first call, by name; none for a stateless model."""
        return create_initial_state(parse_state(self.metadata), self.inputs)

    def bind(self, feeds: Mapping[str, Any]) -> Callable[[], object]:
        """Return a single-threaded call for timing. On a GPU, its tensors stay on the device."""
        arrays = self._convert_feeds(feeds)
        outputs = self.run(arrays)  # Invalid feeds raise a `CnnxError` here.
        if self._gpu:
            return self._gpu.bind_feeds(arrays, outputs)
        return lambda: self._session.run(self._output_names, arrays)

    def end_profiling(self) -> Path:
        """Stop profiling, which `options` must have enabled, and return the path of the trace."""
        return Path(self._session.end_profiling())

    def _convert_feeds(self, feeds: Mapping[str, Any]) -> Arrays:
        if not isinstance(feeds, (dict, Mapping)) or feeds.keys() != self._input_names:
            actual = list(feeds) if isinstance(feeds, Mapping) else type(feeds).__name__
            raise CnnxError(f"Pass a dict with {'; '.join(map(str, self.inputs))}, not {actual}.")
        return {spec.name: convert_dtype(feeds[spec.name], spec) for spec in self.inputs}

    def _describe_failure(self, arrays: Arrays, error: Exception) -> str:
        for spec in self.inputs:
            if not spec.accepts_shape(shape := arrays[spec.name].shape):
                return f"Input {spec} does not accept an array of shape {list(shape)}."
        return f"onnxruntime failed on these inputs: {summarize_ort_error(error)}"


def _to_spec(argument: ort.NodeArg) -> TensorSpec:
    name = argument.type.removeprefix("tensor(").removesuffix(")")
    name = _DTYPES.get(name, name)
    dtype = np.dtype(name if name in np.sctypeDict else object)
    return TensorSpec(argument.name, dtype, tuple("?" if n is None else n for n in argument.shape))

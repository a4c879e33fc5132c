"""Run a model on CUDA or TensorRT: its options, its fallback nodes and its CUDA graphs."""

import os
from collections.abc import Callable
from functools import partial

import onnx
import onnxruntime as ort
from google.protobuf.message import DecodeError

from cnnx.errors import CnnxError, ProviderError
from cnnx.file_io import PathLike
from cnnx.graphs.gpu_traits import GpuTraits
from cnnx.messages import format_count
from cnnx.onnx_io.loading import load_model
from cnnx.options import Provider
from cnnx.runtime import providers
from cnnx.runtime.cuda_graphs import DEVICE_LOCK, GraphCache, copy_to_device
from cnnx.runtime.ort_loading import create_ort_session
from cnnx.runtime.provider_options import PROVIDER_NAMES, build_provider_list
from cnnx.tensor_spec import Arrays

type NodeList = list[tuple[str, str]]  # The name and op type of each node.


class GpuExecutor:
    def __init__(
        self,
        model: PathLike | bytes,
        provider: Provider,
        options: ort.SessionOptions,
        tf32: bool,
        cuda_graphs: bool,
    ):
        traits, metadata = _read_traits(model)
        if traits.needs_cudnn and provider is Provider.CUDA:
            providers.check_cudnn()
        if provider is Provider.TENSORRT and not tf32:
            # onnxruntime has no option for TensorRT's TF32, which is on by default.
            os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
        selected = build_provider_list(provider, metadata, tf32, traits.has_float16_conv)
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        with DEVICE_LOCK:
            self.session = create_ort_session(model, selected, options)
        self._output_names = [output.name for output in self.session.get_outputs()]
        self._nodes = _group_nodes(self.session, provider)
        self._provider, self._graphs = provider, None
        # The profiler records only the kernel launches of an ordinary run.
        can_capture = provider is Provider.CUDA and not options.enable_profiling
        if cuda_graphs and can_capture and traits.is_replayable:
            (name, cuda_options), cpu = selected
            capturing = [(name, cuda_options | {"enable_cuda_graph": "1"}), cpu]
            create_session = partial(create_ort_session, model, capturing, options)
            run_kernels = partial(_run_kernels, self.session, self._output_names)
            self._graphs = GraphCache(run_kernels, create_session, cuda_options["use_tf32"] == "1")

    @property
    def cpu_nodes(self) -> NodeList:
        return self._nodes[Provider.CPU]

    @property
    def notes(self) -> list[str]:
        notes = [_describe_fallback(self.cpu_nodes, "the GPU to the CPU")] if self.cpu_nodes else []
        if self._provider is Provider.TENSORRT and (nodes := self._nodes[Provider.CUDA]):
            notes.append(_describe_fallback(nodes, "TensorRT to CUDA"))
        if self._graphs and self._graphs.failure:
            notes.append(
                f"Calls launch each kernel instead of a CUDA graph: {self._graphs.failure}"
            )
        return notes

    def run(self, feeds: Arrays) -> Arrays:
        try:
            with DEVICE_LOCK:
                if self._graphs:
                    return self._graphs.run(feeds)
                return _run_kernels(self.session, self._output_names, feeds)
        except Exception as error:
            providers.raise_device_error(error)
            raise

    def bind_feeds(self, feeds: Arrays, expected: Arrays) -> Callable[[], None]:
        """Return a call whose inputs and outputs stay on the device."""
        with DEVICE_LOCK:
            if self._graphs and (graph := self._graphs.capture_graph(feeds, expected)):
                graph.run(feeds)
                return graph.replay
            binding = self.session.io_binding()
            for name, array in feeds.items():
                binding.bind_ortvalue_input(name, copy_to_device(array))
        for name in self._output_names:
            binding.bind_output(name, "cuda")

        def run_on_device() -> None:
            with DEVICE_LOCK:
                self.session.run_with_iobinding(binding)
                binding.synchronize_outputs()

        return run_on_device


def _run_kernels(session: ort.InferenceSession, output_names: list[str], feeds: Arrays) -> Arrays:
    return dict(zip(output_names, session.run(output_names, feeds), strict=True))


def _read_traits(content: PathLike | bytes) -> tuple[GpuTraits, dict[str, str]]:
    try:
        model = load_model(
            onnx.load_from_string(content) if isinstance(content, bytes) else content
        )
    except CnnxError, DecodeError:  # onnxruntime reads its own format, or reports the error.
        return GpuTraits(), {}
    return GpuTraits.from_model(model), model.metadata_props


def _group_nodes(session: ort.InferenceSession, requested: Provider) -> dict[Provider, NodeList]:
    partitions = session.get_provider_graph_assignment_info()
    groups = {
        provider: [
            (n.name, n.op_type) for p in partitions if p.ep_name == name for n in p.get_nodes()
        ]
        for provider, name in PROVIDER_NAMES.items()
    }
    if any(groups.values()) and not groups[requested]:
        kind, other = ("CUDA", "cpu") if requested is Provider.CUDA else ("TensorRT", "cuda")
        raise ProviderError(f"No node has a {kind} kernel. Use the provider {other}.")
    return groups


def _describe_fallback(nodes: NodeList, direction: str) -> str:
    count, ops = format_count(len(nodes), "node"), ", ".join(sorted({op for _, op in nodes}))
    return f"{count} fell back from {direction}: {ops}; the first is {nodes[0][0]!r}."

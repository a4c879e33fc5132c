"""`cnnx.inspect`: describe an ONNX file or a TensorFlow source."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import onnx_ir as ir

from cnnx import reference, sources
from cnnx.api.backend_process import require_tensorflow_backend
from cnnx.data import Data, Samples
from cnnx.data.batch_iterables import MAX_EXAMPLE_SAMPLES
from cnnx.errors import CnnxError
from cnnx.file_io import PathLike, read_file_header
from cnnx.graphs import cost_analysis
from cnnx.graphs.gpu_traits import GpuTraits
from cnnx.graphs.io_specs import get_feed_inputs, get_spec
from cnnx.graphs.pixel_scale_detection import detect_pixel_scale
from cnnx.metadata_keys import SOURCE_KEY, TARGET_KEY
from cnnx.onnx_io.loading import load_model
from cnnx.onnx_io.protobuf_scanner import IR_VERSION_TAG, is_onnx
from cnnx.passes.finalize_names import finalize_model
from cnnx.progress import Progress, ProgressEvent, ignore_progress
from cnnx.runtime import Session
from cnnx.runtime.provider_options import get_cuda_options
from cnnx.runtime.synthetic_inputs import generate_feeds, resolve_input_shapes
from cnnx.sources import load_options
from cnnx.sources.load_options import LoadOptions, SignatureOptions
from cnnx.state import create_initial_state, parse_state
from cnnx.targets.cuda_kernels import describe_cpu_nodes, list_cpu_nodes
from cnnx.tensor_spec import Arrays, TensorSpec, format_dtype

if TYPE_CHECKING:
    from cnnx.sources.traced_source import TracedSource


@dataclass(frozen=True)
class Layer:
    name: str
    ops: list[str]
    parameters: int
    multiply_adds: int | None  # None if the count is unknown.


@dataclass
class Inspection:
    """The result of `inspect`.

    `origin`: The format of the source, or the producer of the ONNX file.
    `inputs`: The `name`, `dtype` and `shape` of each input.
    `outputs`: The `name`, `dtype` and `shape` of each output.
    `opset`: The opset of an ONNX file, or None for a source.
    `metadata`: The metadata properties of an ONNX file.
    `pixel_scale`: The pixel range of the image inputs, such as "0..255", or None if unknown.
    `layers`: Each layer's `name`, `ops`, `parameters` and `multiply_adds` (None if unknown).
    `counted_at`: The input shapes for which the multiply-adds were counted, by name.
    `can_export`: Whether a source can be translated, or None for an ONNX file.
    `can_verify`: Whether the source can be translated, or onnxruntime can load the file.
    `problem`: The error message if `can_export` or `can_verify` is false.
    `notes`: Warnings from loading, translation and counting.
    `state`: For each state input, the output that feeds it in the next call, by name.
    `target`: The deployment target that an ONNX file records, or None.
    `cuda_options`: The CUDA provider options with which `Session` runs an ONNX file.
    `cuda_cpu_nodes`: The name and op type of each node of an ONNX file that has no CUDA kernel.
    """

    origin: str
    inputs: tuple[TensorSpec, ...]
    outputs: tuple[TensorSpec, ...]
    opset: int | None = None
    metadata: dict[str, str] = field(default_factory=dict)
    pixel_scale: str | None = None
    layers: list[Layer] = field(default_factory=list)
    counted_at: dict[str, tuple[int, ...]] = field(default_factory=dict)
    can_export: bool | None = None
    can_verify: bool = False
    problem: str | None = None
    notes: list[str] = field(default_factory=list)
    state: dict[str, str] = field(default_factory=dict)
    target: str | None = None
    cuda_options: dict[str, str] = field(default_factory=dict)
    cuda_cpu_nodes: list[tuple[str, str]] = field(default_factory=list)

    def __repr__(self) -> str:
        return f"<Inspection of {self.origin}: {self.parameters:,} parameters>"

    @property
    def parameters(self) -> int:
        """The parameter count of all layers."""
        return sum(layer.parameters for layer in self.layers)

    @property
    def multiply_adds(self) -> int | None:
        """The multiply-adds of all layers, or None if any is unknown."""
        counts = [layer.multiply_adds for layer in self.layers]
        return None if None in counts or self.can_export is False else sum(filter(None, counts))

    def to_dict(self) -> dict[str, Any]:
        """Return the result as a JSON-serializable dict."""
        fields = asdict(self)
        for role in ("inputs", "outputs"):
            fields[role] = [spec | {"dtype": format_dtype(spec["dtype"])} for spec in fields[role]]
        return fields | {"parameters": self.parameters, "multiply_adds": self.multiply_adds}


@require_tensorflow_backend("model", reads_all_samples=False)
def inspect(
    model: object,
    *,
    size: int | None = None,
    data: Data | None = None,
    inputs: load_options.Names | None = None,
    outputs: load_options.Names | None = None,
    shape: load_options.InputOptions | None = None,
    set: load_options.InputOptions | None = None,
    signature: str | None = None,
    call_only: bool = False,
    weights: PathLike | None = None,
    custom_objects: load_options.CustomObjects | None = None,
    trust: bool = False,
    progress: Progress = ignore_progress,
) -> Inspection:
    """Describe an ONNX file, or any source that `export` accepts, with the options of `export`.

    Multiply-adds are counted for one sample, with `size` on every other dynamic axis. Its
    default is as for `bench`.
    """
    overrides = SignatureOptions.parse(inputs, outputs, shape, set, signature, call_only=call_only)
    options = LoadOptions.from_arguments(model, overrides, weights, custom_objects, trust)
    if options.path is not None and _is_onnx(Path(options.path)):
        if options != LoadOptions(path=options.path) or data is not None:
            raise CnnxError(f"{model} is an ONNX file. Omit the options that load a source.")
        return _inspect_file(Path(options.path), size)
    progress(ProgressEvent("Loading"))
    source = sources.load_source(
        model, None if data is None else Samples.from_data(data, MAX_EXAMPLE_SAMPLES), options
    )
    progress(ProgressEvent("Translating"))
    return _inspect_source(source, size)


def _is_onnx(path: Path) -> bool:
    """Also accept a truncated `.onnx` file, which has an IR version but no graph."""
    if not path.is_file():
        return False
    has_version = read_file_header(path).startswith(IR_VERSION_TAG)
    return (has_version and path.suffix.lower() == ".onnx") or is_onnx(path)


def _inspect_file(path: Path, size: int | None) -> Inspection:
    model = load_model(path)
    version = (model.producer_version or "").split()[:1]  # tf2onnx appends a commit or "None".
    producer = " ".join([model.producer_name or "an unnamed exporter", *version])
    source = model.metadata_props.get(SOURCE_KEY)
    origin = f"ONNX file written by {producer}" + (f" from a {source}" if source else "")
    specs = tuple(map(get_spec, get_feed_inputs(model))), tuple(map(get_spec, model.graph.outputs))
    result = Inspection(origin, *specs, model.opset_imports.get(""), dict(model.metadata_props))
    try:
        Session(path, threads=1, optimization="basic")
    except CnnxError as error:
        result.problem = str(error)
    result.can_verify = result.problem is None
    _describe_graph(result, model, cost_analysis.count_layer_parameters(model), size)
    result.target = model.metadata_props.get(TARGET_KEY)
    result.cuda_options = get_cuda_options(
        model.metadata_props, GpuTraits.from_model(model).has_float16_conv
    )
    result.cuda_cpu_nodes = list_cpu_nodes(model)
    result.notes += describe_cpu_nodes(result.cuda_cpu_nodes)
    return result


def _inspect_source(source: TracedSource, size: int | None) -> Inspection:
    from cnnx.translate import translate_source  # It imports TensorFlow.

    result = Inspection(source.description, source.inputs, source.outputs, notes=list(source.notes))
    variables = _count_variables(source)
    try:
        translation = translate_source(source)
    except CnnxError as error:
        result.can_export = False
        result.problem = str(error).replace("No file was written. ", "")
        result.layers = [Layer(name, [], count, None) for name, count in variables.items()]
        return result
    result.can_export = result.can_verify = True
    result.notes += translation.notes
    model = translation.model
    finalize_model(model, [spec.name for spec in source.outputs], {})
    result.outputs = tuple(map(get_spec, model.graph.outputs))  # These specs name the batch axes.
    _describe_graph(result, model, variables or cost_analysis.count_layer_parameters(model), size)
    return result


def _count_variables(source: TracedSource) -> Counter[str]:
    """Count each layer's weights in `source`, since translation folds some, as in a BatchNorm."""
    counts: Counter[str] = Counter()
    handles = source.function.inputs[len(source.inputs) :]
    for handle, capture in zip(handles, source.captures, strict=True):
        if hasattr(capture, "handle") and capture.dtype.is_floating:
            layers = filter(None, map(source.layers.get, handle.consumers()))
            counts[next(layers, "")] += math.prod(capture.shape)
    return Counter() if "" in counts else counts


def _describe_graph(
    result: Inspection, model: ir.Model, weights: Counter[str], size: int | None
) -> None:
    result.pixel_scale = detect_pixel_scale(model)
    state = parse_state(model.metadata_props)
    result.state = {variable.input: variable.output for variable in state}
    result.counted_at = resolve_input_shapes(model, 1, size)
    counts = cost_analysis.infer_multiply_adds(model, result.counted_at)
    if None in counts.values() or model.functions:
        try:
            counts = _trace_multiply_adds(
                model,
                generate_feeds(model, result.counted_at)
                | create_initial_state(state, result.inputs),
            )
        except CnnxError as error:
            result.notes.append(f"Some multiply-adds cannot be counted. {error}")
    nodes_by_layer: dict[str, list[ir.Node]] = {}
    for node in dict.fromkeys([*model.graph.all_nodes(), *counts]):
        if node.op_type != "Constant":
            nodes_by_layer.setdefault(cost_analysis.get_layer_name(node), []).append(node)
    for name in dict.fromkeys([*nodes_by_layer, *weights]):
        nodes = nodes_by_layer.get(name, [])
        ops = list(dict.fromkeys(node.op_type for node in nodes))
        node_counts = [counts.get(node, 0) for node in nodes]
        total = None if None in node_counts else sum(filter(None, node_counts))
        result.layers.append(Layer(name, ops, weights[name], total))
    if unsupported_ops := ", ".join(_list_unsupported_ops(model)):
        result.notes.append(
            f"The reference executor does not implement {unsupported_ops}, so those nodes are "
            "verified only by comparing the source with onnxruntime."
        )


def _trace_multiply_adds(model: ir.Model, feeds: Arrays) -> dict[ir.Node, int | None]:
    """Execute `model`, to include data-dependent shapes and every iteration of a loop."""
    counts: Counter[ir.Node] = Counter()

    def count_node(node: ir.Node, inputs: list[Any], run: Callable[..., list[Any]]) -> list[Any]:
        results = run(inputs)
        if cost_analysis.has_multiply_adds(node):
            shapes = [np.shape(array) for array in inputs]
            counts[node] += cost_analysis.count_multiply_adds(node, shapes, np.shape(results[0]))
        return results

    reference.Executor(model, None).run(feeds, intercept=count_node)
    return dict(counts)


def _list_unsupported_ops(model: ir.Model) -> list[str]:
    supported = {("", op) for op in reference.supported_ops()}
    supported |= {(domain, name) for domain, name, _ in model.functions}
    used = {(node.domain, node.op_type) for node in model.graph.all_nodes()}
    return sorted(f"{domain}.{op}".lstrip(".") for domain, op in used - supported)

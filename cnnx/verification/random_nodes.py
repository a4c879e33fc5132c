"""Replace a graph's random nodes by fixed draws, and test their distributions on onnxruntime."""

from collections.abc import Sequence
from statistics import NormalDist

import numpy as np
import onnx
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.provenance import get_node_layer, get_node_name
from cnnx.graphs.values import get_attribute, get_attributes, get_input
from cnnx.random_draws import DRAW_KEY, generate_draws
from cnnx.runtime import Session
from cnnx.verification.report.results import Check, Stage

_RANDOM_OPS = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_ALLOWZERO_SINCE = 14
SAMPLE_COUNT = 100_000
# By the Dvoretzky-Kiefer-Wolfowitz inequality, correct draws exceed this with probability 2e-12.
_MAX_CDF_DISTANCE = 0.0118
_MAX_CORRELATION = 7 / SAMPLE_COUNT**0.5


def list_random_nodes(model: ir.Model) -> list[ir.Node]:
    return [n for n in model.graph.all_nodes() if n.op_type in _RANDOM_OPS and not n.domain]


def list_draw_keys(nodes: Sequence[ir.Node]) -> list[int]:
    """Return the key of each node's source op, or else the node's index."""
    return [int(node.metadata_props.get(DRAW_KEY, index)) for index, node in enumerate(nodes)]


def match_draw_keys(nodes: Sequence[ir.Node], baseline_nodes: Sequence[ir.Node]) -> list[int]:
    """Give each of `nodes` the key of a baseline node: by layer, distribution and then order."""
    unused = dict(zip(baseline_nodes, list_draw_keys(baseline_nodes), strict=True))
    keys = []
    for index, node in enumerate(nodes):
        costs = {
            other: (
                get_node_layer(other) != get_node_layer(node),
                _is_normal(other) != _is_normal(node),
            )
            for other in unused
        }
        keys.append(unused.pop(min(costs, key=costs.__getitem__)) if unused else index)
    return keys


def fix_model_draws(model: ir.Model, keys: Sequence[int]) -> None:
    """Turn each random node into an Identity of the draws of its key, which keeps its output."""
    allowzero = 1 if model.opset_imports[""] >= _ALLOWZERO_SINCE else None
    for node, key in zip(list_random_nodes(model), keys, strict=True):
        assert node.graph is not None
        op = Builder(node.graph, [get_node_layer(node)], before=node)
        offset, scale = _get_parameters(node)
        table = offset + scale * generate_draws(key, _is_normal(node)).astype("float64")
        shape, size = _emit_shape(op, node)
        indices = op.Mod(op.Range(0, size, 1), table.size)
        draws = op.Gather(op.constant(table, _get_dtype(node)), indices)
        draws = op.Reshape(draws, shape, allowzero=allowzero)
        node.op_type = "Identity"
        node.attributes.clear()
        node.resize_inputs(1)
        node.replace_input_with(0, draws)


def check_distribution(model: ir.Model, node: ir.Node, provider: str) -> Check | None:
    """Return a failed check unless two calls of `node` give independent, correct samples."""
    session = Session(_build_sampler(model, node), provider)
    feeds = {spec.name: np.zeros(SAMPLE_COUNT, spec.dtype) for spec in session.inputs}
    offset, scale = _get_parameters(node)
    first, second = ((session.run(feeds)["y"].astype("float64") - offset) / scale for _ in range(2))
    levels = np.linspace(0, 1, 201)[1:-1]
    quantiles = list(map(NormalDist().inv_cdf, levels)) if _is_normal(node) else levels
    distance = np.abs(np.searchsorted(np.sort(first), quantiles) / SAMPLE_COUNT - levels).max()
    if distance > _MAX_CDF_DISTANCE:
        problem = f"has a distribution function that is off by {distance:.3f}"
    elif abs(np.corrcoef([first, second, np.roll(first, 1)])[0, 1:]).max() > _MAX_CORRELATION:
        problem = "draws correlated numbers"
    else:
        return None
    problem = f"the random node {get_node_name(node)} {problem}"
    return Check(Stage.RUNTIME, str(node.outputs[0].name), get_node_layer(node), problem=problem)


def _build_sampler(model: ir.Model, node: ir.Node) -> bytes:
    """Return a model that holds only `node`, resized to `SAMPLE_COUNT` elements."""
    helper, dtype = onnx.helper, int(_get_dtype(node))
    attributes = get_attributes(node)
    if not node.inputs:
        attributes["shape"] = [SAMPLE_COUNT]
    names = ["x"] * len(node.inputs)
    x, y = (helper.make_tensor_value_info(name, dtype, [SAMPLE_COUNT]) for name in "xy")
    sampler = helper.make_node(node.op_type, names, ["y"], **attributes)
    graph = helper.make_graph([sampler], "sampler", [x] * len(names), [y])
    opsets = [helper.make_opsetid("", model.opset_imports[""])]
    proto = helper.make_model(graph, opset_imports=opsets, ir_version=model.ir_version)
    return proto.SerializeToString()


def _is_normal(node: ir.Node) -> bool:
    return "Normal" in node.op_type


def _get_parameters(node: ir.Node) -> tuple[float, float]:
    """Return the offset and the scale that `node` applies to standard draws."""
    if _is_normal(node):
        return get_attribute(node, "mean", 0.0), get_attribute(node, "scale", 1.0)
    low = get_attribute(node, "low", 0.0)
    return low, get_attribute(node, "high", 1.0) - low


def _get_dtype(node: ir.Node) -> ir.DataType:
    default = get_input(node, 0).dtype if node.inputs else None
    return ir.DataType(get_attribute(node, "dtype", default or ir.DataType.FLOAT))


def _emit_shape(op: Builder, node: ir.Node) -> tuple[ir.Value, ir.Value]:
    """Return the shape and the element count of the output of `node`."""
    if node.inputs:
        return op.Shape(node.inputs[0]), op.Size(node.inputs[0])
    sizes = list(get_attribute(node, "shape"))
    return op.constant(sizes), op.constant(np.prod(sizes, dtype="int64"))

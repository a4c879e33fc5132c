"""Choose each node's layout, and rebuild the graph to match."""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.editing import replace_value
from cnnx.graphs.op_traits import ELEMENTWISE_OPS
from cnnx.graphs.origins import copy_origins, permute_axes
from cnnx.graphs.shape_inference import refine_shape
from cnnx.graphs.values import get_constant, get_dims, get_input, get_producer, get_rank
from cnnx.passes.layout.op_rules import create_emitter, get_data_inputs, skip_elementwise_ops
from cnnx.passes.layout.views import Layout, View, convert_layout, estimate_size, get_axis_mapping
from cnnx.passes.rewriting import create_builder

# After these ops, activations run before the Transpose, which onnxruntime then fuses into a Conv.
_CHANNELS_LAST = ("MatMul", "Gemm", "LayerNormalization")


def propagate_layout(model: ir.Model) -> int:
    return sum(_LayoutPropagator(graph).run() for graph in list(model.graphs()))


class _LayoutPropagator:
    def __init__(self, graph: ir.Graph):
        self._graph = graph
        self._nodes = [node for node in graph if not node.domain]
        self._preferred = _find_preferred_layouts(self._nodes)
        self._views: dict[ir.Value, View] = {}
        self._converted: dict[tuple[View, Layout], ir.Value] = {}

    def run(self) -> int:
        replaced = [node for node in self._nodes if self._rewrite_node(node)]
        # The remaining consumers of a replaced node require the source layout.
        restored: dict[View, ir.Value] = {}
        for node in reversed(replaced):
            op = create_builder(node)
            for old in node.outputs:
                if old.uses() or old.is_graph_output():
                    view = self._views[old]
                    new = convert_layout(op, view, Layout.create_identity(len(view.shape)))
                    replace_value(old, new, op)
                    if new is not view.value and view in restored:  # Share one copy.
                        replace_value(restored[view], new, op)
                    restored[view] = new
            self._graph.remove(node, safe=True)
        return len(replaced)

    def _get_view(self, value: ir.Value) -> View:
        shape = get_dims(value) or ()
        return self._views.get(value) or View(value, Layout.create_identity(len(shape)), shape)

    def _rewrite_node(self, node: ir.Node) -> bool:
        """Assign views to the outputs of `node`, if it can run on the views of its inputs."""
        if any(get_rank(value) is None for value in node.outputs):
            return False
        if node.op_type == "Shape":
            return self._rewrite_shape(node)
        if _is_index_op(node) and not any(value in self._views for value in node.inputs):
            return False
        if (mapping := get_axis_mapping(node)) is not None:
            view = self._get_view(get_input(node, 0))
            axes = tuple(None if axis is None else view.layout.axes[axis] for axis in mapping)
            self._set_view(node.outputs[0], view.value, Layout(axes, view.layout.rank))
            return True
        inputs = get_data_inputs(node)
        if not inputs or any(get_rank(value) is None for value in inputs):
            return False
        rank = max(get_rank(value) or 0 for value in inputs)
        views = [self._get_view(value).broadcast(rank) for value in inputs]
        for layout in self._rank_layouts(node, views):
            if layout == Layout.create_identity(rank):
                return False
            if emit := create_emitter(node, layout):
                op = create_builder(node)
                results, layout = emit(op, self._convert_inputs(op, node, views, layout))
                for old, new in zip(node.outputs, results, strict=True):
                    self._set_view(old, new, layout)
                return True
        return False

    def _rank_layouts(self, node: ir.Node, views: list[View]) -> list[Layout]:
        """Return layouts by ascending cost. A tie keeps the input layout, which allows fusion."""
        shape = get_dims(node.outputs[0]) or ()
        identity = Layout.create_identity(len(views[0].shape))
        tensors = [view for view in views if get_constant(view.value) is None]
        tensors.sort(key=lambda view: -estimate_size(view.shape))
        layouts = [view.layout for view in tensors if view.layout != identity]
        preferred = self._preferred.get(node.outputs[0]) if len(shape) == identity.rank else None
        shapes = [view.shape for view in views] + ([shape] if len(shape) == identity.rank else [])
        options = [*layouts, *([preferred] if preferred and tensors else []), identity]
        source = skip_elementwise_ops(tensors[0].value) if tensors and not layouts else None
        if get_producer(source, *_CHANNELS_LAST):
            options.reverse()

        def estimate_cost(layout: Layout) -> int:
            output = View(node.outputs[0], layout, shape)
            output_cost = output.estimate_copy_cost(preferred) if preferred else 0
            return output_cost + sum(view.estimate_copy_cost(layout) for view in views)

        candidates = (o for o in dict.fromkeys(options) if all(map(o.can_represent, shapes)))
        return sorted(candidates, key=estimate_cost)

    def _convert_inputs(
        self, op: Builder, node: ir.Node, views: list[View], layout: Layout
    ) -> list[ir.Value]:
        # A scalar broadcasts in any layout, and onnxruntime's fusions match only scalars.
        broadcasts = node.op_type in ELEMENTWISE_OPS and any(view.layout.rank for view in views)
        inputs = []
        for view in views:
            is_scalar = broadcasts and not view.layout.rank
            if not is_scalar and (view, layout) not in self._converted:
                self._converted[view, layout] = convert_layout(op, view, layout)
            inputs.append(view.value if is_scalar else self._converted[view, layout])
        return inputs

    def _set_view(self, old: ir.Value, new: ir.Value, layout: Layout) -> None:
        shape = get_dims(old) or ()
        if new.producer() is not None:
            sizes = dict(zip(layout.axes, shape, strict=True))
            refine_shape(new, tuple(sizes.get(index, 1) for index in range(layout.rank)))
        copy_origins(old, new, permute_axes(layout.axes, layout.rank))
        self._views[old] = View(new, layout, shape)

    def _rewrite_shape(self, node: ir.Node) -> bool:
        """Rewrite a Shape node to read the physical tensor, so that it causes no copy."""
        view = self._views.get(get_input(node, 0))
        if view is None or not view.shape:
            return False
        op = create_builder(node)
        sizes = [
            op.Shape(view.value, start=index, end=index + 1)
            if index is not None and isinstance(size, str)
            else op.constant([size])
            for index, size in zip(view.layout.axes, view.shape, strict=True)
        ][node.attributes.get_int("start") : node.attributes.get_int("end")]
        replace_value(node.outputs[0], op.Concat(*sizes, axis=0), op)
        return True


def _is_index_op(node: ir.Node) -> bool:
    """Return whether `node` computes sizes or indices, which no layout makes faster."""
    result = node.outputs[0]
    return (get_rank(result) or 0) < 2 or result.dtype in (ir.DataType.INT32, ir.DataType.INT64)


def _find_preferred_layouts(nodes: list[ir.Node]) -> dict[ir.Value, Layout]:
    """Map each value to the layout that its first layout-sensitive consumer requires."""
    layouts: dict[ir.Value, Layout] = {}
    for node in reversed(nodes):
        result = node.outputs[0]
        layout = layouts.get(result) or Layout.create_identity(get_rank(result) or 0)
        if (mapping := get_axis_mapping(node)) is not None:
            x, physical = get_input(node, 0), dict(zip(mapping, layout.axes, strict=True))
            layouts[x] = Layout(tuple(map(physical.get, range(get_rank(x) or 0))), layout.rank)
        elif operands := get_data_inputs(node):
            layouts.update((x, layout) for x in operands if get_rank(x) == get_rank(result))
        elif node.op_type != "Shape":
            inputs = filter(None, node.inputs)
            layouts.update((x, Layout.create_identity(get_rank(x) or 0)) for x in inputs)
    return layouts

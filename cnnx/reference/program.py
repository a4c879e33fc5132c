"""Execute one graph: the main graph, a control-flow subgraph or a function body."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.onnx_io.loading import to_read_only
from cnnx.reference import op_binding
from cnnx.reference.errors import UnsupportedOpError, describe_node
from cnnx.reference.functions import build_schema_function
from cnnx.reference.precision import to_working_dtype
from cnnx.reference.schedule import ExecutionPlan, Schedule, get_subgraphs_by_name
from cnnx.reference.weight_cache import MAX_CACHED_BYTES, WeightCache

type Intercept = Callable[[ir.Node, list[Any], Callable[[list[Any]], list[Any]]], list[Any]]
type Values = dict[ir.Value, Any]


@dataclass(frozen=True)
class ExecutionContext:
    """The state that a graph inherits from its model or enclosing function."""

    dtype: np.dtype | None
    opsets: Mapping[str, int]
    functions: Mapping[ir.OperatorIdentifier, ir.Function]
    attributes: Mapping[str, ir.Attr] = field(default_factory=dict)  # the caller's attributes
    callers: tuple[ir.OperatorIdentifier, ...] = ()


class ExecutableGraph:
    """A scheduled graph with cached weights and kernels. It stores no per-run state."""

    def __init__(
        self, graph: ir.Graph, context: ExecutionContext, static: Collection[ir.Value] = ()
    ):
        self.graph = graph
        self.context = context
        self.schedule = Schedule(graph)
        self.weights = WeightCache(graph)
        self._steps: dict[ir.Node, ExecutableNode] = {}
        # Static values depend only on shapes and constants, and retain their declared dtypes.
        self.static_values = {*static, *(set(graph.initializers.values()) - set(graph.inputs))}
        for node in self.schedule.node_indices:
            dependencies = self.schedule.dependencies[node]
            if node.op_type in ("Shape", "Size") or self.static_values.issuperset(dependencies):
                self.static_values.update(node.outputs)

    @cached_property
    def full_plan(self) -> ExecutionPlan:
        return self.schedule.create_plan(self.graph.outputs)

    @cached_property
    def folded_plan(self) -> tuple[ExecutionPlan, Values]:
        """The full plan without the nodes that depend only on weights, and their outputs."""
        constants = set(self.graph.initializers.values()) - set(self.graph.inputs)
        for node, _ in self.full_plan.steps if self.weights.is_small else ():
            if constants.issuperset(self.schedule.dependencies[node]):
                constants.update(node.outputs)
        plan = self.schedule.create_plan(self.graph.outputs, constants)
        folded = [value for value in plan.sources if value in constants and value.producer()]
        values: Values = {}
        self.execute_plan(self.schedule.create_plan(folded), values, None)
        arrays = [values[value] for value in folded]
        if all(isinstance(x, np.ndarray) for x in arrays) and (
            sum(x.nbytes for x in arrays) <= MAX_CACHED_BYTES
        ):
            return plan, dict(zip(folded, map(to_read_only, arrays), strict=True))
        return self.full_plan, {}

    def call(self, outer_values: Values, intercept: Intercept | None, *inputs: Any) -> list[Any]:
        values = outer_values | dict(zip(self.graph.inputs, inputs, strict=False))
        self.execute_plan(self.full_plan, values, intercept)
        return [values[value] for value in self.graph.outputs]

    def execute_plan(
        self, plan: ExecutionPlan, values: Values, intercept: Intercept | None
    ) -> None:
        """Add the outputs of `plan` to `values`, and free other values after their last use."""
        fed_values = set(values)
        for value in plan.sources:
            if value not in values:
                values[value] = self.weights.load(value)
        for node, dead_values in plan.steps:
            step = self._steps.get(node) or self._steps.setdefault(node, ExecutableNode(node, self))
            step.run(values, fed_values, intercept)
            for value in dead_values:
                values.pop(value, None)


class ExecutableNode:
    """A node of an `ExecutableGraph`. Its kernel is bound lazily, on the first run."""

    def __init__(self, node: ir.Node, program: ExecutableGraph):
        self.node = node
        self.inputs = tuple(node.inputs)
        self.outputs = tuple(node.outputs)
        named = [index for index, value in enumerate(self.outputs) if value.name]
        self._required_output_count = max(named, default=-1) + 1
        self.dependencies = program.schedule.dependencies[node]
        self.static_values = program.static_values.intersection(self.dependencies)
        is_static = program.static_values.issuperset(self.outputs)
        self.context = replace(program.context, dtype=None) if is_static else program.context
        self.bodies = {
            name: ExecutableGraph(graph, self.context, self.static_values)
            for name, graph in get_subgraphs_by_name(node).items()
        }
        self._callees: dict[tuple[Any, ...], ExecutableGraph] = {}
        self._cached_inputs = [
            (index, value, (node.op_type, index) == ("Conv", 1))
            for index, value in enumerate(self.inputs)
            if value is not None and value.is_initializer() and program.weights.is_small
        ]
        self._weights = program.weights

    def run(self, values: Values, fed_values: set[ir.Value], intercept: Intercept | None) -> None:
        dtype = self.context.dtype
        inputs = [None if value is None else values[value] for value in self.inputs]
        for index, value, is_filter in self._cached_inputs:
            if value not in fed_values:
                inputs[index] = self._weights.convert(value, dtype, is_filter)
        if dtype is not None:
            inputs = [to_working_dtype(item, dtype) for item in inputs]
        if intercept is None:
            results = self._compute_outputs(values, None, inputs)
        else:
            results = intercept(
                self.node, inputs, partial(self._compute_outputs, values, intercept)
            )
        for value, result in zip(self.outputs, results, strict=False):
            if value not in fed_values:
                values[value] = result if dtype is None else to_working_dtype(result, dtype)

    def _compute_outputs(
        self, values: Values, intercept: Intercept | None, inputs: list[Any]
    ) -> list[Any]:
        try:
            results = self._call_kernel(values, intercept, inputs)
            if len(results) < self._required_output_count:
                raise NotImplementedError(f"only the first {len(results)} outputs are supported")
        except CnnxError:
            raise
        except NotImplementedError as error:
            raise UnsupportedOpError(self.node, str(error)) from error
        except Exception as error:
            shapes = ", ".join(map(_describe_value, inputs))
            location = f"{describe_node(self.node)} with inputs ({shapes})"
            raise CnnxError(f"The reference executor failed at {location}: {error}") from error
        results = results[: len(self.outputs)]
        return list(map(_wrap_scalar, results))

    def _call_kernel(self, values: Values, intercept: Intercept | None, inputs: list[Any]) -> Any:
        if self._kernel is None:
            return self._call_function(intercept, inputs)
        kernel = self._kernel
        if self.bodies:
            outer_values = {value: values[value] for value in self.dependencies}
            bodies = {
                name: BoundSubgraph(body, outer_values, intercept)
                for name, body in self.bodies.items()
            }
            kernel = partial(kernel, **bodies)
        results = kernel(*inputs)
        return results if isinstance(results, tuple) else (results,)

    @cached_property
    def _attributes(self) -> dict[str, ir.Attr]:
        """The node's attributes, with references to the calling node's attributes resolved."""
        resolved = {}
        for name, attribute in self.node.attributes.items():
            if attribute.ref_attr_name is None:
                resolved[name] = attribute
            elif (target := self.context.attributes.get(attribute.ref_attr_name)) is not None:
                if target.type == ir.AttributeType.GRAPH:
                    raise NotImplementedError("graph-valued function attributes are unsupported")
                resolved[name] = ir.Attr(name, target.type, target.value)
        return resolved

    @cached_property
    def _kernel(self) -> Callable[..., Any] | None:
        if self.node.op_identifier() in self.context.functions:
            return None
        return op_binding.bind_op(self.node, self._attributes, self._opset, self.context.dtype)

    @property
    def _opset(self) -> int:
        opsets = self.context.opsets
        opset = opsets.get(self.node.domain or "ai.onnx", opsets.get(self.node.domain))
        if opset is None:
            raise NotImplementedError("the model imports no opset for its domain")
        return opset

    def _call_function(self, intercept: Intercept | None, inputs: list[Any]) -> list[Any]:
        local = self.context.functions.get(self.node.op_identifier())
        # A schema's function body may depend on the input dtypes and shapes.
        key = () if local is not None else tuple(map(_describe_value, inputs))
        if key not in self._callees:
            function = local
            if function is None:
                function = build_schema_function(self.node, self._attributes, self._opset, inputs)
            self._callees[key] = self._create_callee(function)
        callee = self._callees[key]
        omitted = dict.fromkeys(callee.graph.inputs)
        if local is not None:
            return callee.call(omitted, intercept, *inputs)
        # A schema's body is not in the model, so skip `intercept` and report errors on this node.
        try:
            return callee.call(omitted, None, *inputs)
        except UnsupportedOpError as error:
            raise NotImplementedError(f"its function body needs {error.node.op_type}") from error
        except CnnxError as error:
            raise ValueError(error.__cause__ or error) from error

    def _create_callee(self, function: ir.Function) -> ExecutableGraph:
        identifier = self.node.op_identifier()
        if identifier in self.context.callers:
            raise ValueError("the function calls itself")
        defaults = {name: a for name, a in function.attributes.items() if a.value is not None}
        context = replace(
            self.context,
            opsets={**self.context.opsets, **function.opset_imports},
            attributes=defaults | self._attributes,
            callers=(*self.context.callers, identifier),
        )
        pairs = zip(function.inputs, self.inputs, strict=False)
        static = [parameter for parameter, argument in pairs if argument in self.static_values]
        return ExecutableGraph(function.graph, context, static)


@dataclass(frozen=True)
class BoundSubgraph:
    """A subgraph bound to its outer-scope values, which If, Loop and Scan call as a function."""

    program: ExecutableGraph
    outer_values: Values
    intercept: Intercept | None

    def __call__(self, *inputs: Any) -> list[Any]:
        return self.program.call(self.outer_values, self.intercept, *inputs)

    def make_loop_counter(self, iteration: int) -> np.ndarray:
        """Return `iteration` in the declared rank: 0 by the spec, but 1 in tf2onnx's models."""
        declared = self.program.graph.inputs[0].shape or ()
        return np.full((1,) * len(declared), iteration, np.int64)

    def make_empty_scan_outputs(self) -> list[np.ndarray]:
        """Return, for each output, the empty array that results from zero iterations."""
        arrays = []
        for value in self.program.graph.outputs:
            shape = [dim if isinstance(dim, int) else 0 for dim in value.shape or ()]
            arrays.append(np.empty((0, *shape), (value.dtype or ir.DataType.FLOAT).numpy()))
        return arrays


def _wrap_scalar(value: Any) -> Any:
    """Return a 0-D array for a scalar, which NumPy's indexing and ufuncs produce instead."""
    if isinstance(value, str):
        return np.array(value, object)
    return np.asarray(value) if isinstance(value, np.generic) else value


def _describe_value(value: Any) -> str:
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    return "None" if value is None else "sequence"

"""Run a model, or any subgraph of the model, on named arrays."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import DTypeLike

from cnnx.errors import CnnxError
from cnnx.onnx_io.loading import ModelLike, load_model
from cnnx.reference.feeds import check_feeds
from cnnx.reference.precision import parse_working_dtype, to_working_dtype
from cnnx.reference.program import ExecutableGraph, ExecutionContext, Intercept
from cnnx.reference.schedule import iterate_defined_values


def run(
    model_or_path: ModelLike, feeds: Mapping[str, Any], dtype: DTypeLike | None = np.float64
) -> dict[str, np.ndarray]:
    """Return the model's outputs by name, with all floating-point values computed in `dtype`."""
    return Executor(model_or_path, dtype).run(feeds)


class Executor:
    """Runs `model` in `dtype`: float32, float64, or None for the model's declared dtypes.

    An `ir.Model` is neither copied nor modified. Create a new executor after editing the model.
    """

    def __init__(self, model: ModelLike, dtype: DTypeLike | None = np.float64):
        self.dtype = parse_working_dtype(dtype)
        self.model = load_model(model)

    def run(
        self,
        feeds: Mapping[str, Any],
        outputs: Iterable[str] | None = None,
        intercept: Intercept | None = None,
    ) -> dict[str, np.ndarray]:
        """Run only the subgraph between `feeds` and `outputs`.

        Both may name any value of the main graph. `intercept(node, inputs, compute)` is called
        for every node instead of `compute(inputs)`, and returns the node's outputs as a list.
        """
        graph, program = self.model.graph, self._program
        targets = list(graph.outputs) if outputs is None else self._find_values(outputs, "output")
        fed = dict(zip(self._find_values(feeds, "feed"), feeds.values(), strict=True))
        is_full_run = outputs is None and all(value.is_graph_input() for value in fed)
        plan = program.full_plan if is_full_run else program.schedule.create_plan(targets, fed)
        missing = [value for value in self.inputs if value not in fed and value in plan.sources]
        for value in missing:
            if not isinstance(value.type, ir.OptionalType):
                raise CnnxError(f"Missing feed for the input {value.name!r}. {self._describe_io()}")

        with np.errstate(all="ignore"):
            values = check_feeds(fed | dict.fromkeys(missing), self.dtype)
            if is_full_run and intercept is None:
                plan, constants = program.folded_plan
                values |= constants
            program.execute_plan(plan, values, intercept)
            return {str(value.name): self._prepare_output(values[value]) for value in targets}

    @cached_property
    def inputs(self) -> list[ir.Value]:
        """The required graph inputs, which have no initializer as a default value."""
        return [value for value in self.model.graph.inputs if not value.is_initializer()]

    @cached_property
    def _program(self) -> ExecutableGraph:
        context = ExecutionContext(self.dtype, self.model.opset_imports, self.model.functions)
        return ExecutableGraph(self.model.graph, context)

    @cached_property
    def _values_by_name(self) -> dict[str | None, ir.Value]:
        values = iterate_defined_values(self.model.graph)
        return {value.name: value for value in values if value.name}

    def _find_values(self, names: Iterable[str], role: str) -> list[ir.Value]:
        try:
            return [self._values_by_name[name] for name in names]
        except KeyError as error:
            raise CnnxError(
                f"The {role} {error} is not in the model. {self._describe_io()}"
            ) from None

    def _describe_io(self) -> str:
        inputs = [value.name for value in self.inputs]
        outputs = [value.name for value in self.model.graph.outputs]
        return f"The model's inputs are {inputs} and its outputs are {outputs}."

    def _prepare_output(self, value: Any) -> Any:
        """Return `value` as a writable C-contiguous array that aliases no weight or feed."""
        if isinstance(value, list):
            return [self._prepare_output(item) for item in value]
        if self.dtype is not None:
            value = to_working_dtype(value, self.dtype)
        return None if value is None else np.require(value, requirements=["C", "W"])

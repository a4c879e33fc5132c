"""Match the inputs and outputs of an ONNX file to those of its source."""

import onnx_ir as ir

from cnnx.errors import CnnxError
from cnnx.graphs.io_specs import get_feed_inputs, get_spec
from cnnx.tensor_spec import TensorSpec
from cnnx.verification.report.results import Stage, StageFailure

type Specs = tuple[TensorSpec, ...]


def get_io_specs(model: ir.Model) -> tuple[Specs, Specs]:
    """Return the specs of the inputs that have no initializer, and those of the outputs."""
    return tuple(map(_get_spec, get_feed_inputs(model))), tuple(map(_get_spec, model.graph.outputs))


def _get_spec(value: ir.Value) -> TensorSpec:
    if not isinstance(value.type, ir.TensorType):
        raise CnnxError(f"Cannot compare {value.name!r}: the value is not a tensor.")
    return get_spec(value)


def match_specs(expected: Specs, actual: Specs, role: str) -> dict[str, str]:
    """Map `expected` to `actual` names: by name if all match, ignoring `:0`, or else by index."""
    if len(expected) != len(actual):
        names, source_names = ([spec.name for spec in specs] for specs in (actual, expected))
        raise StageFailure(Stage.CONVERSION, f"the {role}s are {names}, expected {source_names}")
    by_name = {spec.name.removesuffix(":0"): spec for spec in actual}
    names = [spec.name.removesuffix(":0") for spec in expected]
    if all(name in by_name for name in names):
        actual = tuple(by_name[name] for name in names)
    for source, spec in zip(expected, actual, strict=True):
        if source.dtype != spec.dtype or (role == "input" and not _is_compatible(source, spec)):
            raise StageFailure(Stage.CONVERSION, f"the {role} is {spec}, expected {source}")
    return {source.name: spec.name for source, spec in zip(expected, actual, strict=True)}


def _is_compatible(first: TensorSpec, second: TensorSpec) -> bool:
    if first.shape is None or second.shape is None:
        return True
    return len(first.shape) == len(second.shape) and all(
        isinstance(a, str) or isinstance(b, str) or a == b
        for a, b in zip(first.shape, second.shape, strict=True)
    )

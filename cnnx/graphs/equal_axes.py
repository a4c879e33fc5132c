"""Give one symbol to the dynamic axes of a model's interface that are provably equal.

ONNX's inference gives up on a dynamic axis at any arithmetic, even at a Conv that keeps its size.
This analysis represents such a size as a function of another, and interns equal functions.
"""

import itertools
import math
from collections.abc import Hashable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from cnnx.graphs import OPSET
from cnnx.graphs.shape_inference import infer_outputs, is_anonymous_dim
from cnnx.graphs.symbolic_shapes import Size, get_symbolic_value, multiply_sizes
from cnnx.graphs.values import (
    get_attribute,
    get_constant,
    get_dims,
    get_input,
    get_integers,
    get_optional_input,
    get_producer,
    get_subgraphs,
)

type _Dim = int | str
type _AxisSizes = Iterator[tuple[int, _Dim | None]]  # Sizes of a node's output 0, by axis.
_UNBOUNDED = 2**31 - 1  # A Slice bound of this magnitude is beyond every size.
_symbols = itertools.count()


@dataclass(frozen=True)
class _Affine:
    """The size `(factor * symbol + offset) // divisor`."""

    symbol: str
    factor: int = 1
    offset: int = 0
    divisor: int = 1


def unify_output_axes(model: ir.Model) -> None:
    """Replace the anonymous symbols of the outputs with those of equal axes."""
    dims = [dim for value in model.graph.outputs for dim in get_dims(value) or ()]
    if model.opset_imports[""] < OPSET or not any(map(is_anonymous_dim, dims)):
        return
    graph, analysis = model.clone().graph, _AxisAnalysis()
    for node in graph:
        analysis.update_outputs(node)
    for value, copy in zip(model.graph.outputs, graph.outputs, strict=True):
        if value.shape is not None:
            value.shape = copy.shape


class _AxisAnalysis:
    def __init__(self) -> None:
        self._replacements: dict[_Dim, _Dim] = {}
        self._symbols: dict[Hashable, str] = {}
        self._definitions: dict[_Dim, Hashable] = {}

    def update_outputs(self, node: ir.Node) -> None:
        """Infer the anonymous sizes again, from the unified sizes of the inputs."""
        declared = [get_dims(value) for value in node.outputs]
        if not any(is_anonymous_dim(dim) for dims in declared for dim in dims or ()):
            return
        for value in node.outputs:
            value.shape = None
        with suppress(onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            infer_outputs(node)
        derived = {} if node.domain else dict(self._derive_sizes(node))
        if node.op_type == "If" and not node.domain:
            derived = dict(self._derive_branch_sizes(node))
        for index, (value, dims) in enumerate(zip(node.outputs, declared, strict=True)):
            inferred = dict(enumerate(get_dims(value) or ()))
            unified = []
            for axis, dim in enumerate(dims or ()):
                if is_anonymous_dim(dim):
                    new = (derived.get(axis) if index == 0 else None) or inferred.get(axis, dim)
                    known = self._replacements.get(dim) if dim else None
                    dim = self._replacements[dim] = (
                        known if known and is_anonymous_dim(new) else new
                    )
                unified.append(dim or None)
            value.shape = None if dims is None else ir.Shape(unified)

    def _intern(self, definition: Hashable) -> str:
        if definition not in self._symbols:
            self._symbols[definition] = f"?derived{next(_symbols)}"
            self._definitions[self._symbols[definition]] = definition
        return self._symbols[definition]

    def _get_affine(self, symbol: str) -> _Affine:
        definition = self._definitions.get(symbol)
        return definition if isinstance(definition, _Affine) else _Affine(symbol)

    def _transform(self, dim: _Dim, factor: int = 1, offset: int = 0, divisor: int = 1) -> _Dim:
        """Return the size `(factor * dim + offset) // divisor`."""
        if isinstance(dim, int):
            return (factor * dim + offset) // divisor
        inner = self._get_affine(dim)
        if factor != 1 and inner.divisor != 1:  # The rounding precedes the multiplication.
            inner = _Affine(dim)
        offset = inner.offset * factor + offset * inner.divisor
        factor, divisor = inner.factor * factor, inner.divisor * divisor
        common = math.gcd(factor, divisor)
        result = _Affine(inner.symbol, factor // common, offset // common, divisor // common)
        return inner.symbol if result == _Affine(inner.symbol) else self._intern(result)

    def _to_dim(self, size: Size | None) -> _Dim | None:
        if size is None or size.factor < 1 or not size.symbols:
            return None
        if len(size.symbols) == 1:
            return self._transform(size.symbols[0], size.factor)
        return self._intern(size)

    def _expand_products(self, size: Size) -> Size:
        factors = [Size(size.factor)]
        for symbol in size.symbols:
            match self._definitions.get(symbol):
                case Size() as product:
                    factors.append(product)
                case _Affine(base, factor, 0, 1):
                    factors.append(Size(factor, (base,)))
                case _:
                    factors.append(Size(1, (symbol,)))
        return multiply_sizes(factors)

    def _derive_sizes(self, node: ir.Node) -> _AxisSizes:
        dims = get_dims(x) if node.inputs and (x := node.inputs[0]) is not None else None
        if dims is None or "" in dims:
            return
        match node.op_type:
            case "Conv" | "ConvTranspose" | "MaxPool" | "AveragePool":
                yield from self._derive_window_sizes(node, dims)
            case "Pad" if get_optional_input(node, 3) is None:
                pads = [_get_element(node.inputs[1], i) for i in range(2 * len(dims))]
                for axis, dim in enumerate(dims):
                    before, after = pads[axis], pads[axis + len(dims)]
                    if before and after and not before.symbols + after.symbols:
                        yield axis, self._transform(dim, offset=before.factor + after.factor)
            case "Resize" if "axes" not in node.attributes:
                scales = get_constant(get_optional_input(node, 2))
                for axis, scale in enumerate(() if scales is None else scales.tolist()):
                    if scale.is_integer():
                        yield axis, self._transform(dims[axis], int(scale))
                sizes = get_optional_input(node, 3)
                if sizes and "keep_aspect_ratio_policy" not in node.attributes:
                    yield from ((i, self._to_dim(_get_element(sizes, i))) for i in range(len(dims)))
            case "Tile":
                for axis, count in enumerate(get_integers(node.inputs[1]) or ()):
                    yield axis, self._transform(dims[axis], count) if count else None
            case "DepthToSpace":
                block_size = get_attribute(node, "blocksize")
                yield from ((axis, self._transform(dims[axis], block_size)) for axis in (2, 3))
            case "Range" if (get_integers(node.inputs[0]), get_integers(node.inputs[2])) == (
                [0],
                [1],
            ):
                yield 0, self._to_dim(_get_element(node.inputs[1], 0))
            case "Slice":
                yield from self._derive_slice_sizes(node, dims)
            case "Reshape":
                yield from self._derive_reshape_sizes(node, dims)

    def _derive_branch_sizes(self, node: ir.Node) -> _AxisSizes:
        branches = get_subgraphs(node)
        for inner in itertools.chain(*branches):
            self.update_outputs(inner)
        first, second = (get_dims(branch.outputs[0]) or () for branch in branches)
        if len(first) == len(second):
            yield from ((axis, dim) for axis, dim in enumerate(first) if dim == second[axis])

    def _derive_window_sizes(self, node: ir.Node, dims: tuple[_Dim, ...]) -> _AxisSizes:
        rank = len(dims) - 2
        shape = get_attribute(node, "kernel_shape") or (get_dims(get_input(node, 1)) or ())[2:]
        if len(kernel := [size for size in shape if isinstance(size, int)]) != rank:
            return
        if get_attribute(node, "ceil_mode") or "output_shape" in node.attributes:
            return
        strides, dilations = (get_attribute(node, k, [1] * rank) for k in ("strides", "dilations"))
        pads = get_attribute(node, "pads", [0] * 2 * rank)
        is_same = get_attribute(node, "auto_pad", "").startswith("SAME")
        for index, (dim, stride) in enumerate(zip(dims[2:], strides, strict=True)):
            # The number of positions that the window spans beyond the first and the padding.
            excess = (kernel[index] - 1) * dilations[index] - pads[index] - pads[index + rank]
            if node.op_type != "ConvTranspose":
                yield (
                    index + 2,
                    self._transform(dim, 1, stride - 1 - excess * (not is_same), stride),
                )
            elif not is_same:
                extra = get_attribute(node, "output_padding", [0] * rank)[index]
                yield index + 2, self._transform(dim, stride, excess + extra + 1 - stride)

    def _derive_slice_sizes(self, node: ir.Node, dims: tuple[_Dim, ...]) -> _AxisSizes:
        starts, ends, axes, steps = (get_optional_input(node, index) for index in range(1, 5))
        count = ((starts and get_dims(starts)) or ("",))[0]
        if not isinstance(count, int):
            return
        indices = list(range(count)) if axes is None else get_integers(axes)
        if indices is None:
            return
        sliced = [axis % len(dims) for axis in indices]
        yield from ((axis, dim) for axis, dim in enumerate(dims) if axis not in sliced)
        for index, axis in enumerate(sliced):
            start, end, dim = _get_element(starts, index), _get_element(ends, index), dims[axis]
            step = Size(1) if steps is None else _get_element(steps, index)
            if not (start and end and step) or isinstance(dim, int):
                continue
            if end == Size(1, (dim,)):
                end = Size(_UNBOUNDED)
            size: _Dim = self._intern(("Slice", dim, start, end, step))
            if not (start.symbols or end.symbols or step.symbols):
                size = self._slice_size(dim, start.factor, end.factor, step.factor) or size
            yield axis, size

    def _slice_size(self, dim: str, start: int, end: int, step: int) -> _Dim | None:
        """Return None if a bound may be clamped."""
        if step == -1 and (start == -1 or start >= _UNBOUNDED) and end <= -_UNBOUNDED:
            return dim
        affine, removed = self._get_affine(dim), start - min(end, 0)
        min_size = max(affine.offset // affine.divisor, 0)
        if step < 1 or start < 0 or 0 <= end < _UNBOUNDED or removed > min_size:
            return None
        return self._transform(dim, 1, step - 1 - removed, step)

    def _derive_reshape_sizes(self, node: ir.Node, dims: tuple[_Dim, ...]) -> _AxisSizes:
        if (target := get_symbolic_value(get_input(node, 1))) is None:
            return
        sizes = [Size(dim) if isinstance(dim, int) else Size(1, (dim,)) for dim in dims]
        if not get_attribute(node, "allowzero"):
            target = [sizes[i] if size == Size(0) else size for i, size in enumerate(target)]
        total = self._expand_products(multiply_sizes(sizes))
        known = self._expand_products(multiply_sizes([s for s in target if s != Size(-1)]))
        for axis, size in enumerate(target):
            yield (
                axis,
                self._to_dim(
                    total.divide(known) if size == Size(-1) else self._expand_products(size)
                ),
            )


def _get_element(value: ir.Value | None, index: int) -> Size | None:
    """Evaluate one element of an integer vector, even if its other elements are unknown."""
    if value is None:
        return None
    if (elements := get_symbolic_value(value)) is not None:
        return elements[index] if index < len(elements) else None
    if (cast := get_producer(value, "Cast")) and value.dtype == ir.DataType.INT64:
        return _get_element(cast.inputs[0], index)
    concat = get_producer(value, "Concat")
    for part in concat.inputs if concat else ():
        length = ((part and get_dims(part)) or ("",))[0]
        if not isinstance(length, int):
            return None
        if index < length:
            return _get_element(part, index)
        index -= length
    return None

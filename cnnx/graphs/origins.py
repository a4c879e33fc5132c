"""Record which value of the unoptimized graph each value holds, and in which layout.

Passes update the record, a file stores it, and the verifier checks it by value. A pass that
records nothing is still verified, as part of a larger subgraph.
"""

import hashlib
import json
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

import onnx_ir as ir

from cnnx.graphs.values import get_rank
from cnnx.metadata_keys import ORIGINS_KEY


class AxisOrigin(NamedTuple):
    """An axis that holds `length` positions of the original `axis`, followed by `padding`."""

    axis: int | None  # None for an added axis of size 1.
    start: int = 0
    step: int = 1
    length: int | None = None  # None for all positions up to the end.
    padding: int = 0


type Axes = tuple[AxisOrigin, ...]
type AxisTransform = Callable[[Axes], Axes]


class Origin(NamedTuple):
    value_index: int  # An index into `list_values` of the unoptimized graph.
    axes: Axes | None = None  # None for the original layout.


def list_values(graph: ir.Graph) -> list[ir.Value]:
    return [value for node in graph for value in node.outputs]


def mark_origins(model: ir.Model, values: Iterable[ir.Value] | None = None) -> None:
    """Start the record in the unoptimized `model`, for `values` or else for all values."""
    all_values = list_values(model.graph)
    selected = set(all_values if values is None else values)
    for index, value in enumerate(all_values):
        is_float = value.dtype is None or value.dtype.is_floating_point()
        value.meta[ORIGINS_KEY] = (Origin(index),) if is_float and value in selected else ()
    model.graph.meta[ORIGINS_KEY] = _compute_fingerprint(model.graph)


def copy_origins(old: ir.Value, new: ir.Value, transform: AxisTransform | None = None) -> None:
    """Record that `new` equals `old`, after `transform`. If `new` is `old`, it was transformed."""
    origins = old.meta.get(ORIGINS_KEY, ())
    if origins and transform is not None:
        identity = tuple(map(AxisOrigin, range(get_rank(old) or 0)))
        origins = tuple(o._replace(axes=transform(o.axes or identity)) for o in origins)
    if origins:
        existing = () if new is old else new.meta.get(ORIGINS_KEY, ())
        new.meta[ORIGINS_KEY] = tuple(dict.fromkeys((*existing, *origins)))


def permute_axes(targets: Sequence[int | None], rank: int) -> AxisTransform:
    """Move axis `i` to `targets[i]` among `rank` axes. All other axes have size 1."""

    def transform(axes: Axes) -> Axes:
        moved = dict(zip(targets, axes, strict=True))
        return tuple(moved.get(index, AxisOrigin(None)) for index in range(rank))

    return transform


def slice_axes(slices: dict[int, slice | range]) -> AxisTransform:
    """Keep the positions `slices[i]` of axis `i`. A slice has only a step."""

    def slice_axis(old: AxisOrigin, part: slice | range) -> AxisOrigin:
        length = (
            len(part) if isinstance(part, range) else old.length and -(-old.length // part.step)
        )
        start = old.start + old.step * (part.start or 0)
        return AxisOrigin(old.axis, start, old.step * part.step, length)

    return lambda axes: tuple(
        slice_axis(old, slices[index]) if index in slices else old for index, old in enumerate(axes)
    )


def pad_axis(axis: int, count: int) -> AxisTransform:
    return lambda axes: tuple(
        old._replace(padding=old.padding + count * (index == axis))
        for index, old in enumerate(axes)
    )


def store_origins(model: ir.Model) -> None:
    """Write the record to the metadata, by the final value names, or remove an outdated one."""
    model.metadata_props.pop(ORIGINS_KEY, None)
    if (fingerprint := model.graph.meta.get(ORIGINS_KEY)) is None:
        return
    layouts: dict[Axes | None, int] = {}
    values = {
        value.name: [[index, layouts.setdefault(axes, len(layouts))] for index, axes in origins]
        for value in list_values(model.graph)
        if (origins := value.meta.get(ORIGINS_KEY))
    }
    record = {"graph": fingerprint, "layouts": list(layouts), "values": values}
    model.metadata_props[ORIGINS_KEY] = json.dumps(record, separators=(",", ":"))


def load_origins(
    model: ir.Model, unoptimized: ir.Graph
) -> dict[ir.Value, list[tuple[ir.Value, Axes | None]]] | None:
    """Return the record of `model`, or None if it has no valid one for `unoptimized`."""
    by_name, originals = {v.name: v for v in list_values(model.graph)}, list_values(unoptimized)
    try:
        record = json.loads(model.metadata_props[ORIGINS_KEY])
        if record["graph"] != _compute_fingerprint(unoptimized):
            return None
        layouts = [axes and tuple(map(_parse_axis, axes)) for axes in record["layouts"]]
        return {
            by_name[name]: [(originals[index], layouts[layout]) for index, layout in origins]
            for name, origins in record["values"].items()
        }
    except LookupError, TypeError, ValueError, AttributeError, RecursionError:
        return None


def reindex_origins(
    model: ir.Model,
    unoptimized: ir.Graph,
    record: dict[ir.Value, list[tuple[ir.Value, Axes | None]]],
) -> None:
    """Store `record`, which was loaded before nodes were added to `unoptimized`."""
    indices = {value: index for index, value in enumerate(list_values(unoptimized))}
    for value in list_values(model.graph):
        value.meta[ORIGINS_KEY] = [Origin(indices[x], axes) for x, axes in record.get(value, ())]
    model.graph.meta[ORIGINS_KEY] = _compute_fingerprint(unoptimized)
    store_origins(model)


def _parse_axis(fields: list[int | None]) -> AxisOrigin:
    axis, start, step, length, padding = fields
    numbers = [axis or 0, start, step, length or 0, padding]
    if not step or not all(isinstance(number, int) and number >= 0 for number in numbers):
        raise ValueError(f"invalid axis {fields}")
    return AxisOrigin._make(fields)


def _compute_fingerprint(graph: ir.Graph) -> str:
    """Hash the ops and edges, but no names or weights, which do not affect the correspondence."""
    indices: dict[ir.Value | None, int] = {v: i for i, v in enumerate(list_values(graph))}
    structure = [(node.op_type, [indices.get(value) for value in node.inputs]) for node in graph]
    return hashlib.sha256(json.dumps(structure).encode()).hexdigest()[:16]

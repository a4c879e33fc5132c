"""Store a regular table of row indices compactly, with nodes that the runtime folds at load."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder

_MIN_ENCODED_SIZE = 512  # Fewer indices take less space than the nodes that compute them.
_MAX_PERIOD = 64


def build_row_indices(op: Builder, rows: np.ndarray, rank: int, zero_row: int) -> ir.Value:
    """Return `rows` as a vector. Its axes cycle through `rank` spatial axes."""
    rows = rows.astype("int32")
    if rows.size < _MIN_ENCODED_SIZE:
        return op.constant(rows.ravel())
    return _build_axis_sum(op, rows, rank, zero_row) or _build_differences(op, rows.ravel())


def _build_axis_sum(op: Builder, rows: np.ndarray, rank: int, zero_row: int) -> ir.Value | None:
    """Add one term per spatial axis. `zero_row` is the largest index, so Min selects it."""
    if rank == 1 or rows.ndim % rank:
        return None
    position, terms = np.unravel_index(rows.argmin(), rows.shape), []
    for axis in range(rank):
        line = (
            slice(None) if i % rank == axis else slice(p, p + 1) for i, p in enumerate(position)
        )
        terms.append(rows[*line] - rows.min() * bool(axis))
    if 4 * max(map(np.size, terms)) > rows.size:  # The map is a single row.
        return None
    if not np.array_equal(np.minimum(sum(terms), zero_row), rows):
        return None
    total = op.constant(terms[0])
    for term in terms[1:]:
        total = op.Add(total, term)
    return op.Reshape(op.Min(total, zero_row), [-1])


def _build_differences(op: Builder, rows: np.ndarray) -> ir.Value:
    """Store the second differences at the period that minimizes their nonzero count."""

    def compute_differences(period: int) -> np.ndarray:
        table = np.pad(rows, (2 * period, -rows.size % period)).reshape(-1, period)
        return np.diff(table, 2, axis=0)

    differences = min(map(compute_differences, range(1, _MAX_PERIOD + 1)), key=np.count_nonzero)
    positions = np.flatnonzero(differences).astype("int32")
    if 4 * positions.size > rows.size:
        return op.constant(rows)
    zeros = op.Expand(op.constant(np.int32(0)), [differences.size])
    table = op.ScatterElements(zeros, positions, differences.flat[positions])
    table = op.CumSum(op.CumSum(op.Reshape(table, differences.shape), 0), 0)
    return op.Slice(op.Reshape(table, [-1]), [0], [rows.size])

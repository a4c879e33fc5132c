"""Splitting an axis in two, transposing the two axes and merging them equals a Gather on that axis.

A Gather runs in any layout, so a channel shuffle does not force channels-last.
"""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.values import get_attribute, get_dims, get_input, sole_producer
from cnnx.passes.rewriting import Rule


def _fuse_channel_shuffle(op: Builder, merge: ir.Node) -> ir.Value | None:
    swap = sole_producer(merge.inputs[0], "Transpose")
    split = swap and sole_producer(swap.inputs[0], "Reshape")
    if swap is None or split is None:
        return None
    shape, grouped = get_dims(get_input(split, 0)), get_dims(split.outputs[0])
    swapped_axes = [i for i, axis in enumerate(get_attribute(swap, "perm", ())) if i != axis]
    if not shape or not grouped or "" in shape or shape != get_dims(merge.outputs[0]):
        return None
    if len(swapped_axes) != 2 or swapped_axes[1] != swapped_axes[0] + 1:
        return None
    axis = swapped_axes[0]
    sizes = [size for size in grouped[axis : axis + 2] if isinstance(size, int)]
    if len(sizes) != 2 or shape != (*grouped[:axis], sizes[0] * sizes[1], *grouped[axis + 2 :]):
        return None
    order = np.arange(sizes[0] * sizes[1], dtype="int64").reshape(sizes).T.ravel()
    return op.Gather(split.inputs[0], order, axis=axis)


RULE = Rule(("Reshape",), _fuse_channel_shuffle)

"""Find the constants that store the same elements, in any order of their axes."""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from cnnx.graphs.values import get_constant
from cnnx.graphs.weight_encoding import (
    WeightEncoding,
    get_encoding,
    is_weight_shape,
    set_encoding,
)
from cnnx.passes.weights.derivation import find_rearrangement, view_bits

type WeightGroup = dict[ir.Value, WeightEncoding]  # The encodings have the same stored array.

_MIN_SIZE = 32


def mark_shared_weights(model: ir.Model) -> int:
    """Encode each weight with several uses, so that no rewrite gives one use a separate copy."""
    for group in group_constants(model):
        for value, encoding in group.items() if sum(len(v.uses()) for v in group) > 1 else ():
            if is_weight_shape(encoding.stored.shape):
                set_encoding(value, WeightEncoding(encoding.stored, encoding.steps, is_shared=True))
    return 0  # No node changes.


def group_constants(model: ir.Model) -> list[WeightGroup]:
    by_size: dict[tuple[np.dtype, int], WeightGroup] = defaultdict(dict)
    for value in (value for graph in model.graphs() for value in graph.initializers.values()):
        encoding, tensor = get_encoding(value), value.const_value
        is_candidate = tensor and tensor.size >= _MIN_SIZE and tensor.dtype.numpy().kind in "fiu"
        if (encoding or is_candidate) and (array := get_constant(value)) is not None:
            encoding = encoding or WeightEncoding(array)
            by_size[encoding.stored.dtype, encoding.stored.size][value] = encoding
    return [group for candidates in by_size.values() for group in _group_by_value(candidates)]


def _group_by_value(candidates: WeightGroup) -> list[WeightGroup]:
    if len(candidates) == 1:
        return [candidates]
    buckets: dict[object, list[WeightGroup]] = defaultdict(list)
    for value, encoding in candidates.items():
        bits = view_bits(encoding.stored)
        # Uniform vectors, such as the biases of an untrained model, are equal only by coincidence.
        is_coincidence = not is_weight_shape(bits.shape) and bits.min() == bits.max()
        # The checksum is independent of the order of the elements.
        bucket = buckets[value if is_coincidence else int(bits.sum(dtype=bits.dtype))]
        for group in bucket:
            stored = next(iter(group.values())).stored
            steps = [] if stored is encoding.stored else find_rearrangement(stored, encoding.stored)
            if steps is not None and (not steps or is_weight_shape(stored.shape)):
                group[value] = WeightEncoding(stored, (*steps, *encoding.steps))
                break
        else:
            bucket.append({value: encoding})
    return [group for bucket in buckets.values() for group in bucket]

"""The fixed draws that replace a random op, in the source and in the file, for verification."""

import numpy as np

DRAW_KEY = "_cnnx_draw_key"  # Identifies a source op, as an attribute and in a node's metadata.
_TABLE_SIZE = 4099  # A prime, so that the period aligns with no axis.


def generate_draws(key: int, is_normal: bool) -> np.ndarray:
    """Return standard normal or uniform draws. Element `i` of a tensor is `draws[i % size]`."""
    rng = np.random.default_rng(key)
    return (rng.standard_normal if is_normal else rng.random)(_TABLE_SIZE, np.float32)

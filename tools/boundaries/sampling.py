"""Random ops. Only their shapes, dtypes and supports are deterministic."""

from functools import partial

import tensorflow as tf

from tools.boundaries.operands import Operand, ValueDomain
from tools.boundaries.table import CaseTable

CASES = CaseTable()
SEED = tf.Variable([1, 2], dtype=tf.int64)
raw = tf.raw_ops


def draw_all_variants(name, **arguments):
    """Return the results of the stateful op `name`, and of each of its stateless versions."""
    stateless = "StatelessRandomNormal" if name == "RandomStandardNormal" else f"Stateless{name}"
    results = [getattr(raw, name)(**arguments), getattr(raw, stateless)(seed=SEED, **arguments)]
    if hasattr(raw, f"{stateless}V2"):
        key, counter = raw.StatelessRandomGetKeyCounter(seed=SEED)
        results.append(getattr(raw, f"{stateless}V2")(key=key, counter=counter, alg=1, **arguments))
    return results


def check_support(x, name, low, high, **arguments):
    results = draw_all_variants(name, shape=tf.shape(x), **arguments)
    return [(tf.zeros_like(y), (low <= y) & (y <= high)) for y in results]


def draw_from_allowed_classes(x):
    """Return the logits of the drawn classes, which are 0 unless a class is impossible."""
    logits = tf.where(x == tf.reduce_max(x, 1, keepdims=True), 0.0, -float("inf"))
    results = draw_all_variants("Multinomial", logits=logits, num_samples=5)
    return [(tf.zeros_like(y), tf.gather(logits, y, batch_dims=1)) for y in results]


SUPPORTS = {
    "RandomStandardNormal": {"low": -9, "high": 9, "dtype": tf.float32},
    "RandomUniform": {"low": 0, "high": 1, "dtype": tf.float64},
    "TruncatedNormal": {"low": -2, "high": 2, "dtype": tf.float32},
    "RandomUniformInt": {"low": -3, "high": 1, "minval": -3, "maxval": 2},
}
CASES.add([Operand("n,m")], {k: partial(check_support, name=k, **v) for k, v in SUPPORTS.items()})
CASES.add([Operand("N,M", values=ValueDomain.FINITE)], {"Multinomial": draw_from_allowed_classes})

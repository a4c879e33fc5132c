"""Represent an ONNX node that has no TensorFlow op inside a traced graph."""

import json
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

# The TensorFlow op that represents an ONNX node in a trace. Its `token` attribute contains JSON.
NATIVE_NODE_OP = "PyFuncStateless"
NATIVE_NODE_PREFIX = "onnx:"


def create_native_node(
    op_type: str, inputs: Sequence[tf.Tensor], dtype: tf.DType, shape: Any, **attributes: Any
) -> tf.Tensor:
    token = NATIVE_NODE_PREFIX + json.dumps([op_type, [True] * len(inputs), attributes])
    (result,) = tf.raw_ops.PyFuncStateless(input=inputs, token=token, Tout=[dtype])
    result.set_shape(shape)
    return result

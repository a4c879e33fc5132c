"""Describe the inputs and outputs of a graph as `TensorSpec` objects."""

import numpy as np
import onnx_ir as ir

from cnnx.graphs.values import get_declared_dims
from cnnx.tensor_spec import TensorSpec


def get_spec(value: ir.Value) -> TensorSpec:
    is_tensor = isinstance(value.type, ir.TensorType)
    dtype = np.dtype(value.dtype.numpy() if is_tensor and value.dtype else object)
    shape = get_declared_dims(value)
    return TensorSpec(str(value.name), dtype, shape and tuple("?" if n == "" else n for n in shape))


def get_feed_inputs(model: ir.Model) -> list[ir.Value]:
    """Return the graph inputs without the initializers, which older files list as inputs."""
    return [value for value in model.graph.inputs if not value.is_initializer()]

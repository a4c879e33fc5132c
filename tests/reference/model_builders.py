"""Small ONNX models for the executor's tests."""

from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper


def parse_model(text: str, opset: int = 18, **weights: np.ndarray) -> onnx.ModelProto:
    """Parse `text` in ONNX's text format, importing the domain `local` for its functions."""
    header = f'<ir_version: 10, opset_import: ["": {opset}, "local": 1]>'
    model = onnx.parser.parse_model(header + text)
    model.graph.initializer.extend(numpy_helper.from_array(w, name) for name, w in weights.items())
    return model


def build_single_node_model(
    op_type: str, inputs: list[Any], opset: int, output_count: int = 1, **attributes: Any
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """Return a model with one `op_type` node, and its feeds. None in `inputs` omits that input."""
    names = ["" if value is None else f"x{index}" for index, value in enumerate(inputs)]
    feeds = {name: np.asarray(value) for name, value in zip(names, inputs, strict=True) if name}
    node = helper.make_node(op_type, names, [f"y{i}" for i in range(output_count)], **attributes)
    graph = helper.make_graph(
        [node],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), None)
            for name, x in feeds.items()
        ],
        [onnx.ValueInfoProto(name=name) for name in node.output],
    )
    opsets = [helper.make_opsetid("", opset)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=10), feeds

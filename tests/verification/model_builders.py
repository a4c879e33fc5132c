"""Build small correct and mutated ONNX files."""

import numpy as np
import onnx
from onnx import numpy_helper


def save_text_graph(path, text, **weights):
    """Save a graph in ONNX's text format, naming each node `output/Op`."""
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 18]> graph {text}')
    for node in model.graph.node:
        node.name = f"{node.output[0]}/{node.op_type}"
    for name, array in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(array), name))
    onnx.save(model, path)
    return path


def draw_normal(*shape):
    return np.random.default_rng(shape).normal(size=shape).astype("float32")


def save_mutated_copy(path, destination, node_name, change, index=1):
    """Save a copy of `path` with `change` applied to input `index` of node `node_name`."""
    model = onnx.load(path)
    (node,) = (node for node in model.graph.node if node.name == node_name)
    (weight,) = (t for t in model.graph.initializer if t.name == node.input[index])
    changed = change(numpy_helper.to_array(weight).copy()).astype("float32")
    model.graph.initializer.append(numpy_helper.from_array(changed, "changed"))
    node.input[index] = "changed"
    onnx.save(model, destination)
    return destination


def scale_kernel(kernel):
    return kernel * 1.0005

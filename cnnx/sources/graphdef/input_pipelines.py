"""Recognize the nodes whose outputs are treated as model inputs, without their ancestors."""

from cnnx.sources.graphdef.graph import PLACEHOLDER_OPS, Graph, GraphNode, TensorRef

DEQUEUE_OPS = [f"QueueDequeue{kind}{v}" for kind in ("", "Many", "UpTo") for v in ("", "V2")]
_ITERATOR_OPS = ("IteratorGetNext", "IteratorGetNextSync")
_DECODE_OPS = ("DecodeJpeg", "DecodePng")
_SPARSE_TYPE_ATTRIBUTES = ("sparse_types", "ragged_value_types")


def is_input_pipeline(graph: Graph, node: GraphNode) -> bool:
    if node.op in _DECODE_OPS:
        # Some graphs have no placeholder: the caller feeds over a constant sample image.
        is_sample = graph[graph.find_origin(node.inputs[0])].op == "Const"
        return is_sample and not any(other.op in PLACEHOLDER_OPS for other in graph)
    return node.op in (*_ITERATOR_OPS, *DEQUEUE_OPS) or bool(_list_dense_features(graph, node))


def find_pipeline_outputs(graph: Graph) -> list[TensorRef]:
    pipelines = {node.name for node in graph if is_input_pipeline(graph, node)}
    return [tensor for node in graph for tensor in node.inputs if tensor.node in pipelines]


def get_input_name(graph: Graph, tensor: TensorRef) -> str:
    features = _list_dense_features(graph, graph[tensor])
    return features[tensor.port] if features else str(tensor).replace(":", "_")


def _list_dense_features(graph: Graph, node: GraphNode) -> list[str]:
    """Return the feature name of each output, if `node` parses examples into only dense tensors."""
    if node.op not in ("ParseExample", "ParseExampleV2"):
        return []
    if any(key in node.attr and node.attr[key].list.type for key in _SPARSE_TYPE_ATTRIBUTES):
        return []
    count = len(node.attr["Tdense"].list.type)
    tensors = node.inputs[2 : 2 + count] if node.op == "ParseExample" else node.inputs[3:4]
    arrays = [keys for keys in map(graph.get_constant, tensors) if keys is not None]
    names = [key.decode(errors="replace") for keys in arrays for key in keys.flat]
    return names if len(set(names)) == count else []

"""Compare every handler with TensorFlow on boundary values and sizes."""

import pytest

from cnnx.sources.native_nodes import NATIVE_NODE_OP
from cnnx.translate.registry import HANDLERS
from tools.boundaries.cases import CASES
from tools.boundaries.comparison import check_case
from tools.docs import generate_support_table


@pytest.mark.parametrize("name", CASES)
def test_case_matches_tensorflow(name):
    check_case(CASES[name])


def test_every_handler_has_case():
    op_types = {NATIVE_NODE_OP}
    for case in CASES.values():
        graph = case.trace().graph.as_graph_def()
        functions = (node for function in graph.library.function for node in function.node_def)
        op_types.update(node.op for node in (*graph.node, *functions))
    assert {*HANDLERS, *generate_support_table.list_tf2onnx_ops()} - op_types == set()

"""Find the variable writes in a graph and in the functions that it calls."""

from typing import Any

import tensorflow as tf

_WRITE_PREFIXES: tuple[str, ...] = ("Assign", "ScatterUpdate", "ScatterAdd", "ScatterSub")
_WRITE_PREFIXES += ("ResourceScatter", "ResourceStridedSliceAssign", "ResourceApply")
CALL_OPS = ("PartitionedCall", "StatefulPartitionedCall")
LOOP_OPS = ("While", "StatelessWhile")
BRANCH_OPS = ("If", "StatelessIf", "Case", "StatelessCase")  # Input 0 selects the branch.
_FUNCTION_ATTRIBUTES = ("f", "cond", "body", "then_branch", "else_branch", "branches")


def is_variable_write(op_type: str) -> bool:
    """Return whether `op_type` modifies the variable that is its first input."""
    return op_type.startswith(_WRITE_PREFIXES)


def get_called_graph(operation: tf.Operation, attribute: str) -> Any:
    return operation.graph._get_function(operation.get_attr(attribute).name).graph


def list_called_graphs(operation: tf.Operation) -> list[Any]:
    """Return a call's function, a loop's condition and body, or a conditional's branches."""
    if operation.type not in (*CALL_OPS, *LOOP_OPS, *BRANCH_OPS):
        return []
    names = [name for name in _FUNCTION_ATTRIBUTES if name in operation.node_def.attr]
    functions = tf.nest.flatten([operation.get_attr(name) for name in names])
    return [operation.graph._get_function(function.name).graph for function in functions]


def skip_identities(tensor: tf.Tensor) -> tf.Tensor:
    while tensor.op.type == "Identity":
        tensor = tensor.op.inputs[0]
    return tensor


def find_assigned_inputs(graph: Any) -> set[int]:
    """Return the indices of the inputs of `graph` that are variables to which it writes."""
    written = []
    for operation in graph.get_operations():
        if is_variable_write(operation.type):
            written.append(operation.inputs[0])
        for callee in list_called_graphs(operation):
            offset = int(operation.type in BRANCH_OPS)
            written += [operation.inputs[offset + index] for index in find_assigned_inputs(callee)]
    names = {skip_identities(tensor).name for tensor in written}
    return {index for index, tensor in enumerate(graph.inputs) if tensor.name in names}

"""Find the versions of its assigned variables on which the outputs of a function depend."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from cnnx.sources.variables import CALL_OPS, LOOP_OPS, is_variable_write, list_called_graphs

_SEED_ARGUMENTS = ("seed", "key", "counter")
_SHAPE_OPS = ("Shape", "Size", "Rank", "ZerosLike", "OnesLike")


class Version(NamedTuple):
    """The value of a variable after `write`, or at the start of the call if that is None."""

    variable: int  # The index of its handle among the function's inputs.
    write: tf.Operation | None = None


# Stands for all else that differs between calls: the model's inputs, and random numbers.
EXTERNAL = Version(-1)
type _Versions = frozenset[Version]
type _Value = _Versions | int  # A tensor's dependencies, or the variable of a handle.
type _Memory = dict[int, _Versions]  # The versions that each variable may hold.


class VariableDataflow:
    """Interprets `graph`, whose inputs at the indices `variables` are assigned variables."""

    def __init__(self, graph: Any, input_count: int, variables: Collection[int]):
        # The versions that each write reads directly.
        self._dependencies: dict[Version, _Versions] = defaultdict(frozenset)
        self._memory = {index: frozenset([Version(index)]) for index in variables}
        inputs = [
            index if index in variables else frozenset([EXTERNAL] * (index < input_count))
            for index in range(len(graph.inputs))
        ]
        outputs = self._run_graph(graph, inputs, self._memory, frozenset())
        self._outputs = _merge_values(outputs, self._memory)
        self._live = self._find_closure(self._outputs) - {EXTERNAL}
        # The assigned variables that affect the outputs. All others are training residue.
        self.live_variables = sorted({version.variable for version in self._live})
        # Those whose value from the previous call does.
        self.carried_variables = sorted(v.variable for v in self._live if v.write is None)

    def find_carried_dependencies(self, variable: int) -> set[int]:
        """Return `variable` and all that its updates depend on, which may include `EXTERNAL`."""
        return {v.variable for v in self._find_closure([Version(variable)]) if v.write is None}

    def is_read_only_after_update(self, variable: int) -> bool:
        """Return whether the incoming value of `variable` is read by its only write alone."""
        incoming, (final, *others) = Version(variable), self._memory[variable]
        readers = [version for version in self._live if incoming in self._dependencies[version]]
        is_repeated = final in self._dependencies[final]
        return readers == [final] and not (others or is_repeated or incoming in self._outputs)

    def _find_closure(self, roots: Iterable[Version]) -> set[Version]:
        """Follow the dependencies of `roots`, also into the previous call."""
        visited, pending = set(), list(roots)
        while pending:
            if (version := pending.pop()) not in visited:
                visited.add(version)
                pending += self._dependencies[version]
                pending += () if version.write else self._memory.get(version.variable, ())
        return visited

    def _run_graph(
        self, graph: Any, inputs: Sequence[_Value], memory: _Memory, control: _Versions
    ) -> list[_Value]:
        """Update `memory`. `control` holds the dependencies of the enclosing conditions."""
        values = {tensor.name: x for tensor, x in zip(graph.inputs, inputs, strict=True)}
        for op in graph.get_operations():
            if not op.outputs or op.outputs[0].name not in values:
                results = self._run_op(op, [values[t.name] for t in op.inputs], memory, control)
                values.update(zip((tensor.name for tensor in op.outputs), results, strict=True))
        return [values[tensor.name] for tensor in graph.outputs]

    def _run_op(
        self, op: tf.Operation, inputs: list[_Value], memory: _Memory, control: _Versions
    ) -> list[_Value]:
        if op.type in ("Identity", "IdentityN"):
            return inputs
        if graphs := list_called_graphs(op):
            if op.type in CALL_OPS:
                return self._run_graph(graphs[0], inputs, memory, control)
            run = self._run_loop if op.type in LOOP_OPS else self._run_branches
            return run(graphs, inputs, memory, control)
        if is_variable_write(op.type) and isinstance(variable := inputs[0], int):
            read = inputs[1:] if op.type == "AssignVariableOp" else inputs
            self._dependencies[Version(variable, op)] |= _merge_values([*read, control], memory)
            memory[variable] = frozenset([Version(variable, op)])
        return [_merge_values(_select_dependencies(op, inputs), memory)] * len(op.outputs)

    def _run_branches(
        self, branches: list[Any], inputs: list[_Value], memory: _Memory, control: _Versions
    ) -> list[_Value]:
        condition = _merge_values(inputs[:1], memory)
        memories = [dict(memory) for _ in branches]
        results = [
            self._run_graph(branch, inputs[1:], copy, control | condition)
            for branch, copy in zip(branches, memories, strict=True)
        ]
        memory |= {key: _merge_values([m[key] for m in memories], memory) for key in memory}
        return [_merge_values([*x, condition], memory) for x in zip(*results, strict=True)]

    def _run_loop(
        self, graphs: list[Any], values: list[_Value], memory: _Memory, control: _Versions
    ) -> list[_Value]:
        while True:
            before = values, dict(memory)
            condition = _merge_values(self._run_graph(graphs[0], values, memory, control), memory)
            results = self._run_graph(graphs[1], values, memory, control | condition)
            values = [
                old if isinstance(old, int) else _merge_values([old, new, condition], memory)
                for old, new in zip(values, results, strict=True)
            ]
            memory |= {key: memory[key] | old for key, old in before[1].items()}
            if (values, memory) == before:
                return values


def _merge_values(values: Iterable[_Value], memory: _Memory) -> _Versions:
    return frozenset().union(*(memory[x] if isinstance(x, int) else x for x in values))


def _select_dependencies(op: tf.Operation, inputs: list[_Value]) -> list[_Value]:
    """Return the `inputs` whose values determine the result of `op`, and `EXTERNAL` if random."""
    external = frozenset([EXTERNAL])
    if op.type.startswith("FusedBatchNorm") and op.get_attr("is_training"):
        return inputs[:3]  # The moving statistics affect only their own updates.
    if op.type in _SHAPE_OPS and op.inputs[0].shape.is_fully_defined():
        return []
    if op.type.startswith("Stateless"):  # A seed generator is no state.
        pairs = zip(op.op_def.input_arg, inputs, strict=False)
        return [external if formal.name in _SEED_ARGUMENTS else x for formal, x in pairs]
    has_handle = any(tensor.dtype == tf.resource for tensor in op.inputs)
    return [*inputs, external] if op.op_def.is_stateful and not has_handle else inputs

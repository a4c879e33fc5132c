"""Load a graph's lookup tables from its constants, its checkpoint or its vocabulary files."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import tensorflow as tf

from cnnx.errors import CnnxError, summarize_error
from cnnx.sources.graphdef.graph import Graph, GraphNode, TensorRef

TABLE_OPS = ("HashTableV2", "MutableHashTableV2")
_FILE_INITIALIZER = "InitializeTableFromTextFileV2"
_INITIALIZERS = ("LookupTableImportV2", "InitializeTableV2", _FILE_INITIALIZER)
_UPDATES = (*_INITIALIZERS, "LookupTableInsertV2", "LookupTableRemoveV2")
_FILE_ATTRIBUTES = ("key_index", "value_index", "vocab_size", "offset")
type _Evaluator = Callable[[Sequence[TensorRef]], Sequence[Any]]


class TableLoader:
    """Builds eager tables without running the graph's initializers, which could open any file.

    `assets` maps a node name to the file name that the node receives when the model is loaded.
    """

    def __init__(
        self, graph: Graph, evaluate: _Evaluator, directory: Path | None, assets: Mapping[str, str]
    ):
        self._graph, self._evaluate = graph, evaluate
        self._directory, self._assets = directory, assets
        self.tables: dict[str, tf.lookup.StaticHashTable] = {}

    def reject_updates(self, executed_names: set[str]) -> None:
        if names := sorted(name for name in executed_names if self._graph[name].op in _UPDATES):
            raise CnnxError(
                f"Node {names[0]!r} modifies a lookup table at inference, but an ONNX table is "
                "constant. Initialize the table when the model is loaded."
            )

    def load_table(self, node: GraphNode) -> tf.lookup.StaticHashTable:
        if node.name not in self.tables:
            key_dtype, value_dtype = (
                tf.as_dtype(node.attr[f"{part}_dtype"].type) for part in ("key", "value")
            )
            try:
                initializer = self._create_initializer(node, key_dtype, value_dtype)
                default = tf.zeros((), value_dtype)
                table = tf.lookup.StaticHashTable(
                    initializer, default, experimental_is_anonymous=True
                )
            except tf.errors.OpError as error:
                cause = summarize_error(error)
                raise CnnxError(f"Cannot load the lookup table {node.name!r}: {cause}") from error
            self.tables[node.name] = table
        return self.tables[node.name]

    def _create_initializer(self, table: GraphNode, *dtypes: tf.DType) -> Any:
        graph = self._graph
        writers = [
            node
            for node in graph
            if node.op in _INITIALIZERS and graph.find_origin(node.inputs[0]).node == table.name
        ]
        if not writers:
            raise CnnxError(
                f"The graph has no initializer for its lookup table {table.name!r}. Export its "
                "SavedModel, or freeze the graph with init_all_tables among the outputs."
            )
        writer = writers[-1]
        if writer.op != _FILE_INITIALIZER:
            return tf.lookup.KeyValueTensorInitializer(*self._evaluate(writer.inputs[1:]), *dtypes)
        key_index, value_index, size, offset = (
            writer.attr[name].i if name in writer.attr else 0 for name in _FILE_ATTRIBUTES
        )
        delimiter = writer.attr["delimiter"].s.decode() if "delimiter" in writer.attr else "\t"
        return tf.lookup.TextFileInitializer(
            str(self._find_vocabulary_file(writer)),
            *(dtypes[0], key_index, dtypes[1], value_index),
            vocab_size=size if size > 0 else None,
            delimiter=delimiter,
            value_index_offset=offset,
        )

    def _find_vocabulary_file(self, writer: GraphNode) -> Path:
        names = self._graph.find_ancestors([writer.name]) & self._assets.keys()
        nearest = self._graph.find_origin(writer.inputs[1], ("Identity", "ReadVariableOp"))
        if len(names) > 1:  # One function initializes several tables, each from its own variable.
            users = self._graph.consumers[nearest.node]
            names &= {nearest.node, *(tensor.node for user in users for tensor in user.inputs)}
        constant = self._graph.get_constant(writer.inputs[1])
        file_names = [self._assets[name] for name in names]
        file_names += [] if names or constant is None else [constant.item().decode()]
        if self._directory is not None and len(file_names) == 1:
            root = self._directory.resolve()
            for directory in (root / "assets", root):
                path = (directory / Path(file_names[0]).name).resolve()
                if path.is_relative_to(root) and path.is_file():
                    return path
        raise CnnxError(
            f"Node {writer.name!r} reads the vocabulary file {' or '.join(map(repr, file_names))}, "
            "which is not in the model's directory. Copy it there, or into its assets directory."
        )


def copy_table(table: tf.lookup.StaticHashTable, handle: tf.Tensor) -> tf.Operation:
    """Return an op that fills the graph's table `handle` with the entries of the eager `table`."""
    with tf.__internal__.eager_context.eager_mode():
        keys, values = (tensor.numpy() for tensor in table.export())
    return tf.raw_ops.LookupTableImportV2(table_handle=handle, keys=keys, values=values)

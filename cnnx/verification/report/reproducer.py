"""Save a failing subgraph with its inputs and expected outputs, for a bug report."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from cnnx.file_io import PathLike, open_atomic_file
from cnnx.graphs.subgraph import Subgraph, serialize_subgraph
from cnnx.tensor_spec import Arrays


@dataclass(frozen=True)
class Reproducer:
    model: ir.Model
    subgraph: Subgraph
    inputs: Arrays
    expected: Arrays

    @staticmethod
    def get_paths(path: PathLike) -> list[Path]:
        """Return the paths of the ONNX file, its inputs and its expected outputs."""
        return [Path(path), *(Path(path).with_suffix(f".{k}.npz") for k in ("inputs", "expected"))]

    def save(self, path: PathLike) -> None:
        model_path, *array_paths = self.get_paths(path)
        with open_atomic_file(model_path) as file:
            file.write(serialize_subgraph(self.model, self.subgraph, self.inputs, self.expected))
        for array_path, arrays in zip(array_paths, (self.inputs, self.expected), strict=True):
            arrays = {k: x.astype(str) if x.dtype.hasobject else x for k, x in arrays.items()}
            with open_atomic_file(array_path) as file:
                np.savez(file, allow_pickle=False, **arrays)

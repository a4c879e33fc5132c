"""Adapt the reference executor to `ModelRunner`. It also runs files that onnxruntime rejects."""

from pathlib import Path

import numpy as np

from cnnx.file_io import PathLike, read_file_header
from cnnx.graphs.io_specs import get_spec
from cnnx.reference import Executor
from cnnx.runtime.shape_check import ShapeChecker
from cnnx.tensor_spec import Arrays


class ReferenceSession:
    """A runner that computes in float64 and casts each output to its declared dtype."""

    def __init__(self, model: PathLike):
        read_file_header(Path(model))
        self._executor = Executor(model)
        self.inputs = tuple(map(get_spec, self._executor.inputs))
        self.outputs = tuple(map(get_spec, self._executor.model.graph.outputs))
        self.metadata = self._executor.model.metadata_props
        self.check_shapes = ShapeChecker(Path(model), self.inputs, self.outputs).check_feeds
        self.notes: list[str] = []

    def run(self, feeds: Arrays) -> Arrays:
        results = self._executor.run(feeds)
        for spec in self.outputs:
            if isinstance(results[spec.name], np.ndarray):
                results[spec.name] = results[spec.name].astype(spec.dtype)
        return results

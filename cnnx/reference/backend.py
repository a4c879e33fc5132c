"""Expose the reference executor through ONNX's standard backend interface."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend import base
from onnx.numpy_helper import to_array

from cnnx.errors import CnnxError
from cnnx.reference.executor import Executor


class PreparedModel(base.BackendRep):
    def __init__(self, model: onnx.ModelProto):
        self._executor = Executor(model, dtype=None)

    def run(self, inputs: Any, **kwargs: Any) -> tuple[Any, ...]:
        """Run `inputs`, a mapping or a sequence. The outputs can be indexed by name or position."""
        if not isinstance(inputs, Mapping):
            names = [value.name for value in self._executor.inputs]
            inputs = [inputs] if isinstance(inputs, np.ndarray) else inputs
            if len(inputs) > len(names):
                raise CnnxError(f"Received {len(inputs)} feeds for the inputs {names}.")
            inputs = dict(zip(names, inputs, strict=False))
        decoded = {k: to_array(v) for k, v in inputs.items() if isinstance(v, onnx.TensorProto)}
        results = self._executor.run({**inputs, **decoded})
        outputs = [str(value.name) for value in self._executor.model.graph.outputs]
        return base.namedtupledict("Outputs", outputs)(*(results[name] for name in outputs))


class Backend(base.Backend):
    """An ONNX backend that runs on the CPU in the model's declared dtypes."""

    @classmethod
    def supports_device(cls, device: str) -> bool:
        return device.partition(":")[0] == "CPU"

    @classmethod
    def prepare(cls, model: onnx.ModelProto, device: str = "CPU", **kwargs: Any) -> PreparedModel:
        if not cls.supports_device(device):
            raise CnnxError(f"The reference executor runs on the CPU, not on {device}.")
        return PreparedModel(model)

    @classmethod
    def run_node(
        cls,
        node: onnx.NodeProto,
        inputs: Any,
        device: str = "CPU",
        outputs_info: Sequence[tuple[np.dtype, tuple[int, ...]]] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        input_infos, output_infos = (
            [onnx.ValueInfoProto(name=name) for name in dict.fromkeys(names) if name]
            for names in (node.input, node.output)
        )
        graph = onnx.helper.make_graph([node], "node", input_infos, output_infos)
        opset = kwargs.get("opset_version", onnx.defs.onnx_opset_version())
        model = onnx.helper.make_model(graph, opset_imports=[onnx.helper.make_opsetid("", opset)])
        if not isinstance(inputs, Mapping):
            inputs = dict(zip(filter(None, node.input), inputs, strict=False))
        return cls.prepare(model, device).run(inputs)

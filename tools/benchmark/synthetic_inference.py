"""Run the ONNX file in `sys.argv[1]` on plain onnxruntime, with synthetic inputs."""

import sys

import numpy as np
import onnx
import onnxruntime as ort

# A file does not declare the valid sizes of a dynamic axis, so each is tried until one runs.
DYNAMIC_AXIS_SIZES = (256, 224, 32, 3, 1)


def generate_input(spec: ort.NodeArg, dynamic_size: int) -> np.ndarray:
    """Return an array for `spec`. A dynamic axis 0 has size 1, and the others `dynamic_size`."""
    shape = [
        size if isinstance(size, int) else dynamic_size if axis else 1
        for axis, size in enumerate(spec.shape)
    ]
    if len(shape) == 4 and not any(isinstance(size, int) for size in spec.shape[1:]):
        shape[3] = min(dynamic_size, 3)
    type_name = spec.type.removeprefix("tensor(").removesuffix(")").upper()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(type_name))
    if type_name == "STRING":
        return np.full(shape, "synthetic input text", dtype)
    # Integer inputs truncate to 0, which is a valid index into any table.
    return np.random.default_rng(0).random(shape).astype(dtype)


def run_model(path: str) -> None:
    ort.set_default_logger_severity(4)
    session = ort.InferenceSession(path, providers=["CPUExecutionProvider"])
    errors = []
    for size in DYNAMIC_AXIS_SIZES:
        try:
            session.run(None, {x.name: generate_input(x, size) for x in session.get_inputs()})
        except Exception as error:  # onnxruntime's exceptions have no other common base class.
            errors.append(error)
        else:
            return
    raise errors[0]


if __name__ == "__main__":
    run_model(sys.argv[1])

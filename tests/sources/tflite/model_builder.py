"""Build TFLite files operator by operator, for the operators that the converter does not write."""

import numpy as np
import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema
from tensorflow.lite.tools import flatbuffer_utils

from tests.sources.model_files import write_file


class ModelBuilder:
    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.model = schema.ModelT(version=3, operatorCodes=[], buffers=[schema.BufferT()])
        self.model.subgraphs = []
        self.graph = self.add_subgraph()

    def add_subgraph(self):
        self.graph = schema.SubGraphT(tensors=[], inputs=[], outputs=[], operators=[])
        self.model.subgraphs.append(self.graph)
        return self.graph

    def add_tensor(self, shape, dtype="float32", scale=None, zero_point=0, axis=0, **fields):
        index, tensor_type = len(self.graph.tensors), getattr(schema.TensorType, dtype.upper())
        tensor = schema.TensorT(shape=list(shape), type=tensor_type, name=f"t{index}", **fields)
        if scale is not None:
            scales = np.float32(scale).ravel().tolist()
            tensor.quantization = schema.QuantizationParametersT(
                scale=scales, zeroPoint=[zero_point] * len(scales), quantizedDimension=axis
            )
        self.graph.tensors.append(tensor)
        return index

    def add_input(self, *arguments, **keywords):
        self.graph.inputs.append(self.add_tensor(*arguments, **keywords))
        return self.graph.inputs[-1]

    def add_output(self, *arguments, **keywords):
        self.graph.outputs.append(self.add_tensor(*arguments, **keywords))
        return self.graph.outputs[-1]

    def add_constant(self, values, dtype="float32", **keywords):
        """With a `scale`, `values` are the quantized integers."""
        data = np.asarray(values, "int8" if dtype == "int4" else dtype)
        shape, data = data.shape, data.ravel().view("uint8")
        if dtype == "int4":
            data = np.pad(data & 15, (0, data.size % 2))
            data = data[::2] | data[1::2] << 4
        self.model.buffers.append(schema.BufferT(data=data))
        return self.add_tensor(shape, dtype, buffer=len(self.model.buffers) - 1, **keywords)

    def add_weights(self, shape, dtype="float32", peak=0.5, channel_axis=None):
        """Add random weights up to `peak`, with a scale for each index of `channel_axis`."""
        if dtype.startswith("float"):
            return self.add_constant(self.rng.uniform(-peak, peak, shape), dtype)
        limit = {"int4": 7, "int8": 127, "int16": 32767}[dtype]
        factors = 1 if channel_axis is None else self.rng.uniform(0.5, 1, shape[channel_axis])
        values = self.rng.integers(-limit, limit + 1, shape)
        return self.add_constant(
            values, dtype, scale=factors * peak / limit, axis=channel_axis or 0
        )

    def add_operator(self, op_type, inputs, outputs, options=None, version=1, **fields):
        """`options` is an options object, or the bytes of a custom operator's options."""
        number = getattr(schema.BuiltinOperator, op_type, schema.BuiltinOperator.CUSTOM)
        code = schema.OperatorCodeT(min(number, 127), None, version, number)
        operator = schema.OperatorT(len(self.model.operatorCodes), inputs, outputs, **fields)
        if number == schema.BuiltinOperator.CUSTOM:
            code.customCode, operator.customOptions = op_type, list(options)
        elif options is not None:
            name = type(options).__name__.removesuffix("T")
            operator.builtinOptions = options
            operator.builtinOptionsType = getattr(schema.BuiltinOptions, name)
        self.model.operatorCodes.append(code)
        self.graph.operators.append(operator)

    def write_model(self, directory):
        content = flatbuffer_utils.convert_object_to_bytearray(self.model)
        return write_file(directory / "model.tflite", content)


def create_litert_interpreter(path, uses_xnnpack=False):
    resolver = "AUTO" if uses_xnnpack else "BUILTIN_WITHOUT_DEFAULT_DELEGATES"
    resolver_type = tf.lite.experimental.OpResolverType[resolver]
    return tf.lite.Interpreter(str(path), experimental_op_resolver_type=resolver_type)


def run_litert(path, *arrays, uses_xnnpack=False):
    interpreter = create_litert_interpreter(path, uses_xnnpack)
    indices = [details["index"] for details in interpreter.get_input_details()]
    for index, array in zip(indices, arrays, strict=True):
        interpreter.resize_tensor_input(index, array.shape)
    interpreter.allocate_tensors()
    for index, array in zip(indices, arrays, strict=True):
        interpreter.set_tensor(index, array)
    interpreter.invoke()
    return [interpreter.get_tensor(item["index"]) for item in interpreter.get_output_details()]

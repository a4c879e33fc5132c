"""Sets of ONNX op types that share a property."""


def _parse_op_types(names: str) -> frozenset[str]:
    return frozenset(names.split())


# These ops preserve every element and its position in memory.
RESHAPE_OPS = _parse_op_types("Identity Reshape Flatten Squeeze Unsqueeze")
# These ops preserve every element, but may change the order or the dtype.
REARRANGING_OPS = RESHAPE_OPS | {"Transpose", "Cast"}
_COPYING_OPS = _parse_op_types("Slice Split Gather Concat Pad Resize Tile Expand")
# These ops copy or interpolate the elements of input 0, without other arithmetic.
DATA_MOVEMENT_OPS = REARRANGING_OPS | _COPYING_OPS
QUANTIZATION_OPS = _parse_op_types("QuantizeLinear DequantizeLinear")
WEIGHTED_OPS = _parse_op_types("Conv ConvTranspose Gemm MatMul Einsum LSTM GRU RNN")
ELEMENTWISE_OPS = _parse_op_types(
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh Cast Ceil Celu Clip Cos Cosh Div Elu Equal Erf
    Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN LeakyRelu Less
    LessOrEqual Log Max Min Mish Mod Mul Neg Not Or Pow Reciprocal Relu Round Selu Sigmoid Sign
    Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor"""
)

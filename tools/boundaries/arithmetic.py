"""Elementwise ops, reductions and matrix products."""

import inspect
from functools import partial

import numpy as np
import tensorflow as tf

from tools.boundaries.operands import Operand, ValueDomain
from tools.boundaries.table import CaseTable

CASES = CaseTable()
INTEGERS = ("int8", "uint8", "int32", "int64")
raw = tf.raw_ops


def call_op(op_type, *inputs, **attributes):
    """Call a raw op with positional inputs."""
    function = getattr(raw, op_type)
    names = inspect.signature(function).parameters
    return function(**dict(zip(names, inputs, strict=False)), **attributes)


def bind_ops(op_types, *constants, **attributes):
    def call(op_type, *inputs):
        return call_op(op_type, *inputs, *constants, **attributes)

    return {op_type: partial(call, op_type) for op_type in op_types.split()}


def add_elementwise(functions, dtypes, arity, values=ValueDomain.EXTREME, **options):
    for dtype in dtypes:
        operands = [Operand("n?,m?", dtype, values)] * arity
        CASES.add(operands, functions, is_elementwise=True, **options)


FLOATS = ("float32", "float64")
UNARY = """Abs Acos Acosh Asin Asinh Atan Atanh Ceil Cos Cosh Erf Exp Expm1 Floor Inv IsFinite IsInf
    IsNan LeakyRelu Log Log1p Neg Reciprocal Relu Relu6 Rint Round Rsqrt Sign Sin Sinh Softplus
    Softsign Sqrt Square Tan Tanh OnesLike ZerosLike"""
add_elementwise(bind_ops(UNARY), ["float32"], 1)
add_elementwise(bind_ops("Exp Expm1 Log Log1p Relu Round Sigmoid Sign Sqrt Tanh"), ["float64"], 1)
# onnxruntime's kernels are accurate relative to 1, not to a result near 0.
add_elementwise(bind_ops("Elu Erfc Selu Sigmoid"), ["float32"], 1, absolute_tolerance=2e-7)
add_elementwise(bind_ops("Abs Neg Sign Square Relu Relu6"), ("int8", "int32", "int64"), 1)
add_elementwise(bind_ops("Invert"), INTEGERS, 1)
COMPARISONS = "Equal NotEqual Less LessEqual Greater GreaterEqual Maximum Minimum"
add_elementwise(bind_ops(f"{COMPARISONS} Add AddV2 Sub Mul"), (*FLOATS, *INTEGERS), 2)
add_elementwise(
    bind_ops("""Atan2 Div DivNoNan FloorMod Mod MulNoNan Pow RealDiv SquaredDifference
        TruncateDiv TruncateMod Xdivy Xlog1py Xlogy"""),
    ["float32"],
    2,
)
add_elementwise(bind_ops("BitwiseAnd BitwiseOr BitwiseXor LeftShift RightShift"), INTEGERS, 2)
# TensorFlow flushes a denormal quotient to 0 before it takes the floor.
add_elementwise(bind_ops("FloorDiv"), ["float32"], 2, ValueDomain.MODERATE)
POWERS = {
    "Pow": lambda x, y: tf.pow(x, y % 64),
    "large_exponent": lambda x, y: tf.pow(tf.sign(x), y),
    "constant_exponent": lambda x, y: tf.pow(x, 5) + tf.pow(y, 0),
}
add_elementwise(POWERS | bind_ops("SquaredDifference"), ("int32", "int64"), 2)
add_elementwise(bind_ops("LogicalAnd LogicalOr Equal"), ["bool"], 2)
add_elementwise(bind_ops("LogicalNot"), ["bool"], 1)
add_elementwise(
    bind_ops("Div FloorDiv FloorMod Mod TruncateDiv TruncateMod"), ("int32", "int64"), 2
)
add_elementwise(
    {
        "ClipByValue": lambda x: call_op("ClipByValue", x, -1.0, 2.0),
        "clip": lambda x: tf.clip_by_value(x, -1, 2),
        "select": lambda x: tf.where(x > 0, tf.math.log(x), x),
        "log_sigmoid": lambda x: tf.math.log(tf.sigmoid(tf.clip_by_value(x, -80, 3))),
        "root_of_sigmoid": lambda x: tf.sqrt(tf.sigmoid(tf.maximum(x, -80))),
        "inverse_of_scaled_sigmoid": lambda x: 1 / (tf.sigmoid(tf.maximum(x, -80)) * 2 + 1e-30),
        "sigmoid_above_threshold": lambda x: tf.sigmoid(x) > 1e-12,
        "amplified_sigmoid": lambda x: tf.sigmoid(tf.maximum(x, -80)) * 1e9,
        "log_sigmoid_in_branch": lambda x: (
            lambda y: tf.cond(tf.size(y) > 1, lambda: tf.math.log(y), lambda: y)
        )(tf.sigmoid(tf.clip_by_value(x, -80, 3))),
        "Bucketize": lambda x: call_op("Bucketize", x, [-1.0, 0.0, 1.5]),
        "sign_bit": lambda x: tf.bitwise.bitwise_and(
            tf.bitcast(tf.where(tf.math.is_nan(x), 0.0, x), tf.int32), tf.int32.min
        ),
        "FakeQuant": lambda x: [
            tf.quantization.fake_quant_with_min_max_args(x, -1.3, 2.0),
            tf.quantization.fake_quant_with_min_max_vars(x, -1.0, 0.7, 4, narrow_range=True),
        ],
        "QuantizeAndDequantize": lambda x: [
            call_op("QuantizeAndDequantizeV2", x, -1.3, 2.0, True, 8, True),
            call_op("QuantizeAndDequantizeV3", x, -1.3, 2.3, 5),
            call_op("QuantizeAndDequantizeV4", x, 0.0, 2.1, False, 12, True),
        ],
        "Dequantize": lambda x: [
            x
            * tf.quantization.dequantize(
                np.array([(200,)], tf.quint8.as_numpy_dtype), -1.0, 3.0, mode
            )
            for mode in ("MIN_FIRST", "MIN_COMBINED", "SCALED")
        ],
    },
    ["float32"],
    1,
)
add_elementwise(
    {"swish": tf.nn.silu, "gelu": tf.nn.gelu, "mish": lambda x: x * tf.tanh(tf.nn.softplus(x))},
    ["float32"],
    1,
    ValueDomain.MODERATE,
    absolute_tolerance=1e-6,
)
for dtype in (*INTEGERS, "bool"):
    casts = {"Cast": lambda x: [tf.cast(x, to) for to in (*INTEGERS, *FLOATS, "bool")]}
    add_elementwise(casts, [dtype], 1)
add_elementwise({"Cast": lambda x: [tf.cast(x, to) for to in (*FLOATS, "bool")]}, FLOATS, 1)
# The cast of a float outside the integer dtype's range is unspecified.
add_elementwise({"truncate": lambda x: tf.cast(x, "int32")}, ["float32"], 1, ValueDomain.FINITE)
add_elementwise(
    {"saturate": lambda x: tf.saturate_cast(x * 99, "uint8")}, FLOATS, 1, ValueDomain.FINITE
)


def reduce_along_axes(op_type, x):
    axes = ([1], [0, 2], [-1], [0, 1, 2], [])
    return [call_op(op_type, x, tf.constant(a, "int32"), len(a) == 2) for a in axes]


def bind_reductions(op_types):
    return {op_type: partial(reduce_along_axes, op_type) for op_type in op_types.split()}


for dtype in FLOATS:
    CASES.add([Operand("n,m,k", dtype)], bind_reductions("Sum Mean Max Min EuclideanNorm"))
CASES.add([Operand("n,m,3", values=ValueDomain.UNIT)], bind_reductions("Prod"))
for dtype in INTEGERS:
    CASES.add([Operand("n,m,k", dtype, ValueDomain.EXTREME)], bind_reductions("Sum Prod Max Min"))
    CASES.add([Operand("N,M,K", dtype, ValueDomain.EXTREME)], bind_reductions("Mean"))
CASES.add([Operand("n,m,k", "bool")], bind_reductions("All Any"))
CASES.add(
    [Operand("n,m")],
    {
        "mean_of_selection": lambda x: tf.reduce_mean(tf.boolean_mask(x, x > 2)),
        "max_of_selection": lambda x: tf.reduce_max(tf.boolean_mask(x, x > 2)),
        "computed_axes": lambda x: tf.reduce_max(x, tf.range(tf.shape(x)[0] % 2), True),
        "variance": lambda x: tf.math.reduce_variance(x, 1),
        "logsumexp": lambda x: tf.reduce_logsumexp(x, 1),
        "AddN": lambda x: tf.add_n([x, x * x, -x]),
        **bind_ops("L2Loss Softmax LogSoftmax"),
    },
)
CASES.add(
    [Operand("N,M", values=ValueDomain.FINITE)],
    {
        "log_of_softmax": lambda x: tf.math.log(tf.nn.softmax(x * 9)),
        "normalized_sigmoids": lambda x: (s := tf.sigmoid(x - 40)) / tf.reduce_sum(s, 1, True),
        "log_of_mixture": lambda x: tf.math.log(tf.sigmoid(x[:, :1] - 40) @ [[0.2, 0.8]]),
    },
)
CASES.add(
    [Operand("N,M", values=ValueDomain.DISTINCT)],
    {"best_sigmoid": lambda x: tf.argmax(tf.sigmoid(x - 40), 1)},
)
for dtype in (*FLOATS, *INTEGERS):
    values = ValueDomain.MODERATE if dtype in FLOATS else ValueDomain.EXTREME
    cumulative_ops = {
        op_type: lambda x, op_type=op_type: [
            call_op(op_type, x, 1, exclusive=flag, reverse=flag) for flag in (False, True)
        ]
        for op_type in ("Cumsum", "Cumprod")[: 1 + (dtype in ("float32", "int32"))]
    }
    CASES.add([Operand("n,m", dtype, values)], cumulative_ops)
    # The position of a NaN in an ordering is unspecified.
    ordering = {
        **bind_ops("ArgMax ArgMin", 1),
        "TopKV2": lambda x: tf.math.top_k(x, tf.minimum(tf.shape(x)[1], 2)),
    }
    CASES.add([Operand("n,m", dtype, ValueDomain.FINITE if dtype in FLOATS else values)], ordering)
for dtype in ("float32", "int32", "int64"):
    values = ValueDomain.MODERATE if dtype in FLOATS else ValueDomain.EXTREME
    CASES.add([Operand("n,k", dtype, values), Operand("k,m", dtype, values)], bind_ops("MatMul"))
    CASES.add(
        [Operand("b?,n,k", dtype, values), Operand("b?,m,k", dtype, values)],
        {
            **bind_ops("BatchMatMulV2", adj_y=True),
            **bind_ops("BatchMatMulV3", Tout=dtype, adj_y=True),
            "Einsum": partial(tf.einsum, "...nk,...mk->...mn"),
        },
    )
CASES.add(
    [Operand("N,3,2", values=ValueDomain.FINITE)],
    {
        "einsum_of_selection": lambda x: [
            tf.einsum(equation, *[tf.boolean_mask(x, x[:, 0, 0] > 1)] * 2)
            for equation in ("...k,...k->...", "nik,njk->ij", "nik,nil->nkl")
        ]
    },
)
CASES.add([Operand("b,n,k"), Operand("b,k,m")], bind_ops("BatchMatMul"))
CASES.add([Operand("n,3")] * 2, bind_ops("Cross"))
CASES.add([Operand("n,m,k"), Operand("k")], bind_ops("BiasAdd BiasAddV1"))
CASES.add([Operand("n,2,2", values=ValueDomain.FINITE)], {"determinant": tf.linalg.det})
CASES.add(
    [Operand("n,M"), Operand("n", "int32")],
    {
        "InTopKV2": lambda x, labels: [call_op("InTopKV2", x, labels, k) for k in (0, 1, 2)],
        "sparse_cross_entropy": lambda x, labels: call_op(
            "SparseSoftmaxCrossEntropyWithLogits", x, labels % tf.shape(x)[1]
        )[0],
    },
)
CASES.add(
    [Operand("n,M"), Operand("n,M", values=ValueDomain.UNIT)],
    {"cross_entropy": lambda *inputs: call_op("SoftmaxCrossEntropyWithLogits", *inputs)[0]},
)


def apply_to_complex(function, real, imaginary):
    result = function(tf.complex(real, imaginary))
    return [tf.math.real(result), tf.math.imag(result)] if result.dtype.is_complex else result


def bind_complex(functions):
    return {name: partial(apply_to_complex, function) for name, function in functions.items()}


add_elementwise(bind_complex(bind_ops("Angle Conj")), ["float32"], 2)
add_elementwise(bind_complex(bind_ops("ComplexAbs")), ["float32"], 2, may_propagate_nan=True)
CASES.add(
    [Operand("n,m", values=ValueDomain.FINITE)] * 2,
    bind_complex(
        {
            "complex_arithmetic": lambda z: tf.square(z) * z / (z + 99j) + tf.exp(z / 30),
            "complex_mean": lambda z: tf.reduce_mean(z, 1),
        }
    ),
)
LENGTHS = {"": [5], "2D": [3, 4], "3D": [2, 1, 3]}
for rank, lengths in LENGTHS.items():
    inverse = bind_ops(f"IRFFT{rank}", lengths)
    transforms = bind_complex(bind_ops(f"FFT{rank} IFFT{rank}") | inverse)
    CASES.add([Operand("N,2,3,4", values=ValueDomain.FINITE)] * 2, transforms)
    CASES.add(
        [Operand("n,H,W,K", values=ValueDomain.FINITE)],
        {
            f"RFFT{rank}": lambda x, rank=rank, lengths=lengths: tf.abs(
                call_op(f"RFFT{rank}", x, np.int32(lengths))
            )
        },
    )
CASES.add(
    [Operand("N,M,K", values=ValueDomain.EXTREME)],
    {f"extreme_{k}": f for k, f in bind_reductions("Max Min").items()},
)

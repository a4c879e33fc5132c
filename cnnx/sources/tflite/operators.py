"""Import each TFLite operator as TensorFlow ops on dequantized values."""

from collections.abc import Callable
from functools import partial
from typing import Any

import tensorflow as tf
from tensorflow.lite.python import schema_py_generated as schema

from cnnx.errors import CnnxError
from cnnx.messages import format_option
from cnnx.sources.tflite import neural_network_operators, recurrent_operators, step_operators
from cnnx.sources.tflite.detection import DETECTION_OPERATOR, import_detection
from cnnx.sources.tflite.flatbuffer_model import CUSTOM_PREFIX, get_enum_names, to_int_list
from cnnx.sources.tflite.mediapipe_operators import MEDIAPIPE_IMPORTERS
from cnnx.sources.tflite.operator_context import OperatorContext

_MIRROR_MODES = get_enum_names(schema.MirrorPadMode)
_raw = tf.raw_ops

# Operators with TensorFlow's input order, and no options except a fused activation.
_DIRECT: dict[str, Callable[..., Any]] = {
    "ABS": tf.abs,
    "ADD": tf.add,
    "ADD_N": lambda *terms: tf.add_n(terms),
    "ATAN2": tf.atan2,
    "BATCH_TO_SPACE_ND": tf.batch_to_space,
    "BITWISE_XOR": tf.bitwise.bitwise_xor,
    "BROADCAST_ARGS": tf.broadcast_dynamic_shape,
    "BROADCAST_TO": tf.broadcast_to,
    "CEIL": tf.math.ceil,
    "COMPLEX_ABS": tf.abs,
    "COS": tf.cos,
    "DEQUANTIZE": lambda x: x,
    "DIV": lambda a, b: _raw.Div(x=a, y=b),
    "ELU": tf.nn.elu,
    "EMBEDDING_LOOKUP": lambda ids, table: tf.gather(table, ids),
    "EQUAL": tf.equal,
    "EXP": tf.exp,
    "EXPAND_DIMS": tf.expand_dims,
    "FILL": tf.fill,
    "FLOOR": tf.floor,
    "FLOOR_DIV": tf.math.floordiv,
    "FLOOR_MOD": tf.math.floormod,
    "GATHER_ND": tf.gather_nd,
    "GREATER": tf.greater,
    "GREATER_EQUAL": tf.greater_equal,
    "HARD_SWISH": lambda x: x * tf.nn.relu6(x + 3) / 6,
    "IMAG": tf.math.imag,
    "L2_NORMALIZATION": lambda x: tf.math.l2_normalize(x, -1),
    "LESS": tf.less,
    "LESS_EQUAL": tf.less_equal,
    "LOG": tf.math.log,
    "LOGICAL_AND": tf.logical_and,
    "LOGICAL_NOT": tf.logical_not,
    "LOGICAL_OR": tf.logical_or,
    "LOGISTIC": tf.sigmoid,
    "LOG_SOFTMAX": tf.nn.log_softmax,
    "MATRIX_DIAG": tf.linalg.diag,
    "MATRIX_SET_DIAG": tf.linalg.set_diag,
    "MAXIMUM": tf.maximum,
    "MINIMUM": tf.minimum,
    "MUL": tf.multiply,
    "NEG": tf.negative,
    "NOT_EQUAL": tf.not_equal,
    "PAD": tf.pad,
    "PADV2": lambda x, pads, fill: tf.pad(x, pads, constant_values=tf.reshape(fill, [])),
    "POW": tf.pow,
    "PRELU": lambda x, slope: tf.nn.relu(x) + slope * tf.minimum(x, 0),
    "QUANTIZE": lambda x: x,
    "RANGE": tf.range,
    "RANK": tf.rank,
    "REAL": tf.math.real,
    "RELU": tf.nn.relu,
    "RELU6": tf.nn.relu6,
    "RELU_0_TO_1": lambda x: tf.clip_by_value(x, 0, 1),
    "RELU_N1_TO_1": lambda x: tf.clip_by_value(x, -1, 1),
    "REVERSE_V2": tf.reverse,
    "RFFT2D": tf.signal.rfft2d,
    "RIGHT_SHIFT": tf.bitwise.right_shift,
    "ROUND": tf.round,
    "RSQRT": tf.math.rsqrt,
    "SCATTER_ND": tf.scatter_nd,
    "SEGMENT_SUM": tf.math.segment_sum,
    "SELECT": tf.compat.v1.where,
    "SELECT_V2": tf.where,
    "SIGN": tf.sign,
    "SIN": tf.sin,
    "SLICE": tf.slice,
    "SPACE_TO_BATCH_ND": tf.space_to_batch,
    "SQRT": tf.sqrt,
    "SQUARE": tf.square,
    "SQUARED_DIFFERENCE": tf.math.squared_difference,
    "SUB": tf.subtract,
    "TANH": tf.tanh,
    "TILE": tf.tile,
    "TOPK_V2": tf.math.top_k,
    "TRANSPOSE": tf.transpose,
    **{
        f"UNSORTED_SEGMENT_{name.upper()}": getattr(tf.math, f"unsorted_segment_{name}")
        for name in ("max", "min", "prod", "sum")
    },
    "WHERE": tf.where,
    "ZEROS_LIKE": tf.zeros_like,
}
_REDUCTIONS = {
    "MEAN": tf.reduce_mean,
    "SUM": tf.reduce_sum,
    "REDUCE_PROD": tf.reduce_prod,
    "REDUCE_MAX": tf.reduce_max,
    "REDUCE_MIN": tf.reduce_min,
    "REDUCE_ANY": tf.reduce_any,
    "REDUCE_ALL": tf.reduce_all,
}


def _import_direct(function: Callable[..., Any], op: OperatorContext) -> Any:
    return function(*op)


def _import_reduction(function: Callable[..., Any], op: OperatorContext) -> Any:
    return function(*op, keepdims=op.get_option("keepDims", False))


def _import_arg_reduction(function: Callable[..., Any], op: OperatorContext) -> Any:
    return function(op[0], tf.reshape(op[1], []), op.output_dtype)


def _import_resize(function: Callable[..., Any], op: OperatorContext) -> Any:
    corners, centers = (op.get_option(key, False) for key in ("alignCorners", "halfPixelCenters"))
    return function(images=op[0], size=op[1], align_corners=corners, half_pixel_centers=centers)


def _import_reshape(op: OperatorContext) -> Any:
    """Old files store the target shape in the options, or only in the output tensor."""
    if op.has_input(1) and op[1].shape.rank == 1:
        return tf.reshape(*op)
    new_shape = op.get_option("newShape", None)
    return tf.reshape(op[0], op.output.shape if new_shape is None else to_int_list(new_shape))


def _import_strided_slice(op: OperatorContext) -> Any:
    x, begin, end, strides = op
    axes = {"new_axis": "newAxis", "shrink_axis": "shrinkAxis"}
    names = {"begin": "begin", "end": "end", "ellipsis": "ellipsis"} | axes
    masks = {f"{key}_mask": op.get_option(f"{name}Mask", 0) for key, name in names.items()}
    end = begin + end if op.get_option("offset", False) else end
    return tf.strided_slice(x, begin, end, strides, **masks)


def _import_cast(op: OperatorContext) -> Any:
    """Match LiteRT, whose float-to-integer cast saturates and maps NaN to the maximum."""
    x, dtype = op[0], op.output_dtype
    if not x.dtype.is_floating or not dtype.is_integer:
        return tf.cast(x, dtype)
    is_below_maximum = x < float(dtype.max + 1)
    in_range = tf.where(is_below_maximum, tf.maximum(x, float(dtype.min)), 0)
    return tf.where(is_below_maximum, tf.cast(in_range, dtype), tf.constant(dtype.max, dtype))


def _import_fake_quant(op: OperatorContext) -> Any:
    options = (op.get_option(name) for name in ("min", "max", "numBits", "narrowRange"))
    return tf.quantization.fake_quant_with_min_max_args(op[0], *options)


def _import_lrn(op: OperatorContext) -> Any:
    options = (op.get_option(name) for name in ("radius", "bias", "alpha", "beta"))
    return tf.nn.local_response_normalization(op[0], *options)


def _import_nms(op: OperatorContext) -> Any:
    names = ("boxes", "scores", "max_output_size", "iou_threshold", "score_threshold")
    arguments = {name: op[index] for index, name in enumerate(names)}
    # LiteRT also suppresses a box whose overlap equals the threshold.
    arguments["iou_threshold"] *= 1 - 2**-24
    return _raw.NonMaxSuppressionV4(**arguments, pad_to_max_output_size=True)


def _import_nms_v5(op: OperatorContext) -> Any:
    if tf.get_static_value(op[5]) != 0:
        raise CnnxError(
            f"{op.output.name!r} uses soft suppression, which ONNX does not have. Convert the "
            f"model with soft_nms_sigma=0, or select its inputs with {format_option('outputs')}."
        )
    indices, count = _import_nms(op)
    is_valid = tf.range(tf.size(indices)) < count
    return indices, tf.where(is_valid, tf.gather(op[1], indices), 0), count


def _import_sparse_to_dense(op: OperatorContext) -> Any:
    indices, shape, values, default = op
    indices = indices if indices.shape.rank == 2 else tf.reshape(indices, [-1, 1])
    values = tf.broadcast_to(values, tf.shape(indices)[:1])
    return tf.tensor_scatter_nd_update(tf.fill(shape, tf.reshape(default, [])), indices, values)


def _import_dynamic_update_slice(op: OperatorContext) -> Any:
    x, update, starts = op
    margins = tf.shape(x, starts.dtype) - tf.shape(update, starts.dtype)
    starts = tf.minimum(tf.maximum(starts, 0), margins)
    padding = tf.stack([starts, margins - starts], 1)
    return tf.where(
        tf.pad(tf.ones_like(update, tf.float32), padding) > 0, tf.pad(update, padding), x
    )


OPERATOR_IMPORTERS: dict[str, Callable[[OperatorContext], Any]] = {
    **{op_type: partial(_import_direct, function) for op_type, function in _DIRECT.items()},
    **{op_type: partial(_import_reduction, function) for op_type, function in _REDUCTIONS.items()},
    **{CUSTOM_PREFIX + name: function for name, function in MEDIAPIPE_IMPORTERS.items()},
    CUSTOM_PREFIX + DETECTION_OPERATOR: import_detection,
    **{
        f"{prefix}DIRECTIONAL_SEQUENCE_{cell_type}": partial(function, cell_type)
        for prefix, function in (
            ("UNI", recurrent_operators.import_unidirectional),
            ("BI", recurrent_operators.import_bidirectional),
        )
        for cell_type in ("LSTM", "RNN")
    },
    "LSTM": partial(step_operators.import_cell_step, "LSTM"),
    "RNN": partial(step_operators.import_cell_step, "RNN"),
    "SVDF": step_operators.import_svdf,
    "ARG_MAX": partial(_import_arg_reduction, tf.argmax),
    "ARG_MIN": partial(_import_arg_reduction, tf.argmin),
    "AVERAGE_POOL_2D": partial(neural_network_operators.import_pool, tf.nn.avg_pool2d),
    "BATCH_MATMUL": lambda op: tf.matmul(
        *op, adjoint_a=op.get_option("adjX"), adjoint_b=op.get_option("adjY")
    ),
    "BUCKETIZE": lambda op: _raw.Bucketize(
        input=op[0], boundaries=list(op.get_option("boundaries"))
    ),
    "CAST": _import_cast,
    "CONCATENATION": lambda op: tf.concat(list(op), op.get_option("axis")),
    "CONV_2D": neural_network_operators.import_conv_2d,
    "CONV_3D": neural_network_operators.import_conv_3d,
    "CONV_3D_TRANSPOSE": neural_network_operators.import_transpose_conv_3d,
    "CUMSUM": lambda op: tf.cumsum(*op, op.get_option("exclusive"), op.get_option("reverse")),
    "DEPTHWISE_CONV_2D": partial(neural_network_operators.import_conv_2d, is_depthwise=True),
    "DEPTH_TO_SPACE": lambda op: tf.nn.depth_to_space(op[0], op.get_option("blockSize")),
    "DYNAMIC_UPDATE_SLICE": _import_dynamic_update_slice,
    "FAKE_QUANT": _import_fake_quant,
    "FULLY_CONNECTED": neural_network_operators.import_fully_connected,
    "GATHER": lambda op: tf.gather(
        *op, axis=op.get_option("axis", 0), batch_dims=op.get_option("batchDims", 0)
    ),
    "GELU": lambda op: tf.nn.gelu(op[0], op.get_option("approximate", False)),
    "L2_POOL_2D": neural_network_operators.import_l2_pool,
    "LEAKY_RELU": lambda op: tf.nn.leaky_relu(op[0], op.get_option("alpha")),
    "LOCAL_RESPONSE_NORMALIZATION": _import_lrn,
    "MAX_POOL_2D": partial(neural_network_operators.import_pool, tf.nn.max_pool2d),
    "MIRROR_PAD": lambda op: tf.pad(*op, _MIRROR_MODES[op.get_option("mode")]),
    "NON_MAX_SUPPRESSION_V4": _import_nms,
    "NON_MAX_SUPPRESSION_V5": _import_nms_v5,
    "ONE_HOT": lambda op: tf.one_hot(*op, axis=op.get_option("axis")),
    "PACK": lambda op: tf.stack(list(op), op.get_option("axis")),
    "RESHAPE": _import_reshape,
    "RESIZE_BILINEAR": partial(_import_resize, _raw.ResizeBilinear),
    "RESIZE_NEAREST_NEIGHBOR": partial(_import_resize, _raw.ResizeNearestNeighbor),
    "REVERSE_SEQUENCE": lambda op: tf.reverse_sequence(
        *op, op.get_option("seqDim"), op.get_option("batchDim")
    ),
    "SHAPE": lambda op: tf.shape(op[0], op.output_dtype),
    "SOFTMAX": lambda op: tf.nn.softmax(op[0] * op.get_option("beta")),
    "SPACE_TO_DEPTH": lambda op: tf.nn.space_to_depth(op[0], op.get_option("blockSize")),
    "SPARSE_TO_DENSE": _import_sparse_to_dense,
    "SPLIT": lambda op: tf.split(op[1], op.get_option("numSplits"), tf.reshape(op[0], [])),
    "SPLIT_V": lambda op: tf.split(*op, num=op.get_option("numSplits")),
    "SQUEEZE": lambda op: tf.squeeze(op[0], to_int_list(op.get_option("squeezeDims", None))),
    "STRIDED_SLICE": _import_strided_slice,
    "TRANSPOSE_CONV": neural_network_operators.import_transpose_conv,
    "UNIQUE": lambda op: tf.unique(
        op[0], tf.int64 if op.get_option("idxOutType") == schema.TensorType.INT64 else tf.int32
    ),
    "UNPACK": lambda op: tf.unstack(op[0], op.get_option("num"), op.get_option("axis")),
}

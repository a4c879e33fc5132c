"""Shapes, slices, gathers, scatters, tensor lists and control flow."""

from functools import partial

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla

from tools.boundaries.arithmetic import bind_ops, call_op
from tools.boundaries.operands import Operand, ValueDomain
from tools.boundaries.table import CaseTable

CASES = CaseTable()
raw = tf.raw_ops
MATRIX, INDEX = Operand("n,m"), Operand("", "int32")
VARIABLE = tf.Variable([[1.0, 2], [3, 4], [5, 6]])
TABLE = tf.lookup.StaticHashTable(
    tf.lookup.KeyValueTensorInitializer([-(2**63), 0, 2**53 + 1, 7], [1, 2, 3, 4], "int64"), -1
)


def get_size(x, axis):
    return tf.shape(x)[axis]


RESHAPES = {
    "Reshape": lambda x: [tf.reshape(x, tf.reverse(tf.shape(x), [0])), tf.reshape(x, [-1, 1])],
    "reshape_after_selection": lambda x: tf.reshape(
        y := tf.boolean_mask(x, tf.reduce_any(x > 1, 1)), [1, get_size(y, 0), get_size(y, 1)]
    ),
    "reshape_merging_axes": lambda x: tf.reshape(
        tf.stack([x, x], -1), [get_size(x, 0), get_size(x, 1) * 2]
    ),
    "reshape_to_constant_zero": lambda x: tf.reshape(x[:0], [3, 0, 2]),
    # A size of -1 is ambiguous if another size is 0.
    "reshape_with_inferred_size": lambda x: tf.reshape(x, [tf.maximum(get_size(x, 1), 1), -1]),
}
CASES.add([MATRIX], RESHAPES)
CASES.add([MATRIX], {f"{name}_opset_13": f for name, f in RESHAPES.items()}, opset=13)
CASES.add(
    [MATRIX],
    {
        "identities": lambda x: [
            *(f(x) for f in bind_ops("Identity Snapshot StopGradient PreventGradient").values()),
            *tf.identity_n([x, -x]),
            tf.ensure_shape(x, [None, None]),
        ],
        **bind_ops("CheckNumerics CheckNumericsV2", message=""),
        "sizes": lambda x: [
            *(f(x) for f in bind_ops("Shape Size Rank").values()),
            *tf.shape_n([x, x]),
        ],
        "unit_axes": lambda x: tf.squeeze(tf.expand_dims(tf.transpose(x), -1), -1),
        "joins": lambda x: [
            tf.concat([x, x[:, :1]], -1),
            raw.Concat(concat_dim=0, values=[x, x]),
            *tf.unstack(tf.stack([x, -x], 1), axis=1),
        ],
        "Split": lambda x: tf.split(x, 2, 1),
        "SplitV": lambda x: tf.split(x, [1, -1, 0], 1),
        "Tile": lambda x: [tf.tile(x, [2, 0]), tf.tile(x, tf.shape(x) % 3)],
        "Fill": lambda x: tf.fill(tf.shape(x), tf.reduce_sum(x[:1, :1])),
        "ReverseV2": lambda x: [tf.reverse(x, [1]), tf.reverse(x, [0, -1])],
        "Pad": lambda x: [tf.pad(x, [[0, 1], [2, 0]]), tf.pad(x, [[1, 0]] * 2, constant_values=3)],
        "reflect": lambda x: tf.pad(x, [[0, 0], [2, 1]], "REFLECT"),
        "symmetric": lambda x: tf.pad(x, [[1, 0], [2, 3]], "SYMMETRIC"),
        "edge": lambda x: tf.pad(x, [[0, 0], [1, 1]], "SYMMETRIC"),
        "constant_slices": lambda x: [
            *(
                x[:, start:stop:step]
                for start in (None, -5, 3)
                for stop in (None, -4, 1)
                for step in (2, -1)
            ),
            x[-20::-3, None],
        ],
        "shrink": lambda x: x[-1, ..., None],
        "Where": lambda x: [tf.where(x > 0), tf.where(x)],
        "Select": lambda x: call_op("Select", tf.range(get_size(x, 0)) % 2 == 0, x, -x),
        "MatrixBandPart": lambda x: [tf.linalg.band_part(x, *b) for b in ((0, -1), (1, 0))],
        "diagonals": lambda x: [
            *(call_op(op_type, x) for op_type in ("MatrixDiag", "MatrixDiagPart")),
            call_op("MatrixSetDiag", x, -call_op("MatrixDiagPart", x)),
        ],
        **{
            f"diagonals_{v}": lambda x, v=v: [
                call_op(f"MatrixDiag{v}", x, 1, -1, -1, 5.0),
                part := call_op(f"MatrixDiagPart{v}", x, -1, 0.0),
                call_op(f"MatrixSetDiag{v}", x, -part, -1),
            ]
            for v in ("V2", "V3")
        },
    },
)
CASES.add(
    [MATRIX, INDEX, INDEX],
    {
        "computed_slices": lambda x, i, j: [x[:, i:j], x[:, i:j:-1], x[i::-2], x[:, :j:-1]],
        "computed_index": lambda x, i, j: x[:, i],
        "Slice": lambda x, i, j: tf.slice(x, [0, i % 2], [-1, j % 4 - 1]),
        "Roll": lambda x, i, j: tf.roll(x, [i, j, 1], [0, 1, 1]),
        "Range": lambda x, i, j: tf.range(i, j, tf.where(i < j, 2, -3)),
        "float_range": lambda x, i, j: tf.range(0.0, tf.cast(abs(i), "float32"), 0.1),
    },
)
CASES.add(
    [Operand("n?,m?"), Operand("n,m")],
    {
        "BroadcastTo": lambda x, y: tf.broadcast_to(x, tf.shape(y)),
        "weighted_mean": lambda w, y: (
            tf.reduce_sum(w * y, 0) / tf.reduce_sum(tf.abs(tf.broadcast_to(w, tf.shape(y))), 0)
        ),
        "BroadcastArgs": lambda x, y: tf.broadcast_dynamic_shape(tf.shape(x), tf.shape(y)),
        "add_zeros": lambda x, y: [x + tf.zeros_like(y), x * tf.ones_like(y), x + tf.zeros(3)[:1]],
        "broadcast_then_reshape": lambda x, y: tf.reshape(
            tf.broadcast_to(x, tf.shape(y))[..., None], tf.shape(y)
        ),
    },
)


def wrap_indices(indices, x, axis=0):
    return indices % tf.maximum(get_size(x, axis), 1)


def update_slice(x, update, start):
    function = tf.function(xla.dynamic_update_slice, jit_compile=True)
    return function(x, update, tf.stack([start, start]))


CASES.add([Operand("3,4"), Operand("2,1"), INDEX], {"XlaDynamicUpdateSlice": update_slice})
CASES.add(
    [Operand("N,M"), Operand("k", "int32")],
    {
        "GatherV2": lambda x, i: tf.gather(x, wrap_indices(i, x, 1), axis=1),
        "Gather": lambda x, i: call_op("Gather", x, wrap_indices(i, x)),
        "GatherNd": lambda x, i: tf.gather_nd(x, wrap_indices(i, x)[:, None]),
        "OneHot": lambda x, i: [tf.one_hot(i, get_size(x, 0), axis=a) for a in (0, -1)],
        "variables": lambda x, i: [
            VARIABLE.sparse_read(i % 3),
            VARIABLE.gather_nd(i[:, None] % 3),
            VARIABLE * 2,
            raw.VariableShape(input=VARIABLE.handle),
        ],
    },
)
CASES.add([Operand("n,m", "int64", ValueDomain.EXTREME)], {"LookupTableFindV2": TABLE.lookup})
CASES.add(
    [Operand("n,m,k"), Operand("n,j", "int32")],
    {"batched_gather": lambda x, i: tf.gather(x, wrap_indices(i, x, 2), axis=2, batch_dims=1)},
)
CASES.add(
    [Operand("n,m", values=ValueDomain.FINITE), Operand("n,k", values=ValueDomain.FINITE)],
    {"searchsorted": lambda x, y: [tf.searchsorted(tf.sort(x), y, s) for s in ("left", "right")]},
)
SEGMENT_KINDS = ("Sum", "Prod", "Max", "Min")


def reduce_sparse_segments(op_type, x, ids):
    count = [9] if op_type.endswith("NumSegments") else []
    return call_op(op_type, x, wrap_indices(ids, x), tf.sort(ids % 5), *count)


def scatter_rows(op_type, x, ids):
    indices = wrap_indices(ids, x)[:, None]
    if op_type == "TensorScatterUpdate":  # The result for duplicate indices is unspecified.
        indices = tf.range(tf.size(ids))[::-1, None]
    return call_op(op_type, x[::-1] * 0.5, indices, x)


for dtype in ("float32", "int64"):
    operands = [Operand("n,m", dtype), Operand("n", "int32")]
    CASES.add(
        operands,
        bind_ops(" ".join(f"UnsortedSegment{k}" for k in SEGMENT_KINDS), 8),
        may_propagate_nan=True,
    )
    CASES.add(
        operands,
        {
            **{
                f"Segment{k}": lambda x, ids, k=k: call_op(f"Segment{k}", x, tf.sort(ids % 5))
                for k in (*SEGMENT_KINDS, "Mean")
            },
            "ScatterNd": lambda x, ids: tf.scatter_nd(ids[:, None] % 4, x, [4, get_size(x, 1)]),
            "ReverseSequence": lambda x, n: tf.reverse_sequence(x, n % (get_size(x, 1) + 1), 1),
        },
        may_propagate_nan=True,
    )
CASES.add(
    [MATRIX, Operand("n", "int32")],
    {
        **{
            op_type: partial(reduce_sparse_segments, op_type)
            for kind in ("Sum", "Mean", "SqrtN")
            for op_type in (f"SparseSegment{kind}", f"SparseSegment{kind}WithNumSegments")
        },
        **{
            f"TensorScatter{kind}": partial(scatter_rows, f"TensorScatter{kind}")
            for kind in ("Update", "Add", "Sub", "Max", "Min")
        },
        "DynamicPartition": lambda x, ids: tf.dynamic_partition(x, ids % 3, 3),
        "DynamicStitch": lambda x, ids: [
            call_op(op_type, [tf.range(tf.size(ids))[::-1]], [x])
            for op_type in ("DynamicStitch", "ParallelDynamicStitch")
        ],
    },
    may_propagate_nan=True,
)
CASES.add(
    [Operand("n,m", "int32"), Operand("n,m", values=ValueDomain.FINITE)],
    {
        "Bincount": lambda ids, w: [call_op("Bincount", abs(ids), 4, x) for x in (w, tf.zeros(0))],
        "DenseBincount": lambda ids, w: [
            call_op("DenseBincount", abs(ids), 4, w),
            call_op("DenseBincount", abs(ids), 4, tf.zeros(0), binary_output=True),
        ],
    },
)
for dtype in ("float32", "int32", "int64"):
    values = ValueDomain.FINITE if dtype == "float32" else ValueDomain.EXTREME
    CASES.add([Operand("n", dtype, values)], bind_ops("Unique UniqueWithCounts"))
CASES.add(
    [Operand("n", values=ValueDomain.DISTINCT)],
    {
        "InvertPermutation": lambda x: tf.math.invert_permutation(tf.argsort(x)),
        "SparseToDense": lambda x: call_op(
            "SparseToDense", tf.where(x > 0), tf.shape(x, "int64"), x[x > 0], -1.0
        ),
    },
)


def apply_to_sparse(function, x):
    return tf.sparse.to_dense(function(tf.sparse.from_dense(x)))


CASES.add(
    [Operand("N,M", "int32")],
    {
        "SparseReshape": partial(apply_to_sparse, lambda x: tf.sparse.reshape(x, [-1, 1])),
        "SparseFillEmptyRows": partial(
            apply_to_sparse, lambda x: tf.sparse.fill_empty_rows(x, 5)[0]
        ),
    },
)
CASES.add(
    [Operand("1,N", "int32"), Operand("1,M", "int32")],
    {
        f"set_{name}": lambda a, b, function=function: function(a, b).values
        for name, function in (("union", tf.sets.union), ("difference", tf.sets.difference))
    },
)


def access_list(x):
    items = tf.TensorArray(x.dtype, get_size(x, 0), clear_after_read=False).unstack(x)
    items = items.write(0, -items.read(0)).scatter([0], items.gather([get_size(x, 0) - 1]))
    return items.stack(), items.concat(), call_op("TensorListLength", items.flow)


def loop_over_rows(x, has_side_effect):
    def add_row(index, total):
        if has_side_effect:
            tf.debugging.Assert(index >= 0, [index])
        return index + 1, total + x[index]

    return tf.while_loop(lambda i, _: i < get_size(x, 0), add_row, [0, tf.zeros(tf.shape(x)[1:])])


def choose_branches(x, get_factor):
    branches = [lambda: x * get_factor(), lambda: x[:1], lambda: -x]
    return [
        tf.cond(tf.size(x) > 2, *branches[:2]),
        tf.switch_case(get_size(x, 0) - 1, branches),
        tf.function(branches[0], autograph=False)(),
    ]


CASES.add(
    [Operand("n,3")],
    {
        "tensor_list": access_list,
        "map_fn": lambda x: tf.map_fn(tf.reduce_max, x),
        "scan": lambda x: tf.scan(tf.add, x, tf.zeros(3)),
        "stateless_loop": partial(loop_over_rows, has_side_effect=False),
        "stateful_loop": partial(loop_over_rows, has_side_effect=True),
        "stateless_branches": partial(choose_branches, get_factor=lambda: 2.0),
        "stateful_branches": partial(choose_branches, get_factor=lambda: VARIABLE[0, 1]),
    },
)

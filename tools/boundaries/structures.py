"""Linear systems, ragged and sparse tensors, and strings."""

import tensorflow as tf

from tools.boundaries.operands import Operand, ValueDomain
from tools.boundaries.table import CaseTable

CASES = CaseTable()
Ragged = tf.RaggedTensor


def add_dominant_diagonal(x):
    """Return a well-conditioned matrix, for elements of `x` from 0 to 1."""
    return x + 2 * x.shape[-1] * tf.eye(x.shape[-1], dtype=x.dtype)


def require_pivoting(x):
    """Return a well-conditioned matrix whose first element is 0, unless its size is 1."""
    return tf.roll(tf.linalg.band_part(add_dominant_diagonal(x), -1, 0), 1, -1)


def solve_triangular(x, rhs):
    return [
        tf.linalg.triangular_solve(add_dominant_diagonal(x), rhs, lower, adjoint)
        for lower in (False, True)
        for adjoint in (False, True)
    ]


for size, dtype in ((1, "float32"), (4, "float32"), (3, "float64")):
    matrices = Operand(f"n,{size},{size}", dtype, ValueDomain.UNIT)
    CASES.add(
        [matrices, Operand(f"n,{size},k", dtype, ValueDomain.FINITE)],
        {
            f"MatrixInverse_{size}": lambda x, _: [
                tf.linalg.inv(require_pivoting(x), adjoint) for adjoint in (False, True)
            ],
            f"MatrixSolve_{size}": lambda x, rhs: [
                tf.linalg.solve(require_pivoting(x), rhs, adjoint) for adjoint in (False, True)
            ],
            f"LogMatrixDeterminant_{size}": lambda x, _: [
                tf.linalg.slogdet(y) for y in (-require_pivoting(x), x * 0)
            ],
            f"Cholesky_{size}": lambda x, _: tf.linalg.cholesky(add_dominant_diagonal(x)),
        },
    )
    CASES.add(
        [Operand(f"N?,{size},{size}", dtype, ValueDomain.UNIT), Operand(f"N?,{size},K", dtype)],
        {f"MatrixTriangularSolve_{size}": solve_triangular},
        may_propagate_nan=True,
    )
CASES.add(
    [Operand("n,3", values=ValueDomain.FINITE)],
    {"indefinite_cholesky": lambda x: tf.linalg.cholesky(tf.linalg.diag(x))},
)


def select_positive(x):
    return tf.ragged.boolean_mask(x, x > 0)


def select_by_row_ids(x):
    indices = tf.where(x > 0)
    row_count = tf.shape(x, tf.int64)[0]
    return Ragged.from_value_rowids(tf.gather_nd(x, indices), indices[:, 0], row_count)


def nest_rows(x):
    """Return a tensor with two ragged axes and a uniform one."""
    rows = select_positive(x)
    rows = rows.with_values(tf.stack([rows.values, -rows.values], -1))
    return Ragged.from_row_starts(rows, tf.range(0, rows.nrows(), 3))


def convert_to_dense(ragged):
    uniform_axes = [None] * (ragged.shape.rank - 2)
    shapes = None, [None, 2, *uniform_axes], [4, None, *uniform_axes], ragged.bounding_shape() * 1
    return [ragged.to_tensor(7, shape=shape) for shape in shapes]


def gather_rows(ragged):
    indices = tf.range(ragged.nrows())[::-2]
    return [tf.gather(ragged, x).to_tensor() for x in (indices, tf.stack([indices, indices], -1))]


def list_sparse_components(ragged):
    sparse = ragged.to_sparse()
    return sparse.indices, sparse.values, sparse.dense_shape


CASES.add(
    [Operand("n,m")],
    {
        f"ragged_{build.__name__}_{convert.__name__}": lambda x, f=convert, g=build: f(g(x))
        for build in (select_positive, select_by_row_ids, nest_rows)
        for convert in (convert_to_dense, gather_rows, list_sparse_components)
    }
    | {
        "ragged_from_padding": lambda x: Ragged.from_tensor(x, padding=0.0).to_tensor(-1),
        "ragged_sum": lambda x: tf.reduce_sum(select_positive(x), 1),
        "ragged_concat": lambda x: tf.concat([select_positive(x), x], 1).to_tensor(),
        "ragged_slice": lambda x: select_positive(x)[:, 1:3].to_tensor(),
        "ragged_boolean": lambda x: (select_positive(x) > 1).to_tensor(True),
        "SparseToDense": lambda x: [
            tf.sparse.to_dense(tf.sparse.from_dense(x), 3),
            tf.raw_ops.SparseToDense(
                sparse_indices=tf.where(tf.reshape(x, [-1]) > 0)[:, 0],
                output_shape=[tf.size(x, tf.int64)],
                sparse_values=True,
                default_value=False,
            ),
        ],
    },
)
for dtype in ("int32", "float32"):
    CASES.add(
        [Operand("N", dtype, ValueDomain.FINITE)] * 2,
        {
            "RaggedRange": lambda start, limit: [
                tf.ragged.range(*bounds).to_tensor()
                for bounds in ((limit,), (start, limit, 2), (start, 1, -3), (1, limit[0]))
            ]
        },
    )


def create_table(keys, values, default):
    return tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(keys, values), default)


KEYS = ["a", "", "青", "a\0"]
STRING_TABLES = [
    create_table(KEYS, tf.constant([5, -1, 2**40, 0], tf.int64), -7),
    create_table(KEYS, [1, 2, 3, 4], 0),
    create_table(KEYS, [0.5, 1, 2, 3], -1.0),
    create_table(KEYS, ["w", "x", "", "é"], "?"),
]
NAME_TABLE = create_table([2, 0, -7], ["two", "", "é"], "?")
CASES.add(
    [Operand("n,m?", "object"), Operand("n?,m", "object")],
    {
        "Equal": lambda x, y: [x == y, x != y, x == "a", tf.equal([[["é"]], [["a"]], [["é"]]], x)],
        "LookupTableFindV2": lambda x, _: [table.lookup(x) for table in STRING_TABLES],
        "LookupTableSizeV2": lambda x, _: tf.size(x, tf.int64) + NAME_TABLE.size(),
        "Select": lambda x, y: [tf.where(x == "", y, x), tf.where(x == "a", "yes", "no")],
        "data_movement": lambda x, _: [
            tf.concat([x, tf.fill([tf.shape(x)[0], 1], "é"), tf.zeros_like(x)], 1),
            tf.transpose(tf.tile(x, [1, 2]))[::-1],
            tf.stack([x, x]),
            tf.pad(x, [[0, 1], [2, 0]]),
            tf.pad(x, [[1, 0], [0, 1]], constant_values="é"),
            tf.boolean_mask(x, x != "a"),
            tf.ragged.boolean_mask(x, x != "a").to_tensor("?"),
            tf.unique(tf.reshape(x, [-1]))[0],
        ],
        "indexing": lambda x, _: [
            tf.gather(x, tf.where(tf.reduce_any(x == "a", 1))),
            tf.gather_nd(x, tf.where(tf.reduce_any(x == "a", 1))),
            tf.gather(x, tf.argsort(tf.cast(x == "a", tf.int32), stable=True), batch_dims=1),
            tf.split(tf.concat([x, x], 0), 2),
            tf.roll(x, 1, 1),
        ],
        "map_fn": lambda x, _: tf.map_fn(lambda row: tf.where(row == "", "?", row), x),
    },
)
CASES.add(
    [Operand("n,m", "int32")],
    {
        "string_values": lambda x: [
            NAME_TABLE.lookup(x),
            tf.as_string(x),
            tf.gather(KEYS, x % 4),
            tf.gather(tf.reshape(KEYS, [2, 2]), tf.size(x) % 2)[1],
        ]
    },
)

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from cnnx import reference
from cnnx.errors import CnnxError
from cnnx.reference import ops
from tests.reference.model_builders import parse_model

FLOATS = [np.float32, np.float64]


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [(np.float64, np.float64(2**-30)), (np.float32, np.float32(0)), (None, np.float32(0))],
)
def test_working_dtype_determines_rounding(dtype, expected):
    model = parse_model(
        "g (float x) => (y) { sum = Add(x, tiny) same = Cast<to = 1>(sum) y = Sub(same, x) }",
        tiny=np.array(2**-30, np.float32),
    )
    assert_array_equal(reference.run(model, {"x": 1.0}, dtype)["y"], expected, strict=True)


@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize(
    ("cast", "rounded"),
    [
        ("Cast<to = 10>(x)", 1365 / 4096),
        ("CastLike(x, half)", 1365 / 4096),
        ("Cast<to = 16>(x)", 171 / 512),
        ("Cast<to = 17>(x)", 11 / 32),
    ],
)
def test_narrow_cast_rounds_and_returns_working_dtype(cast, rounded, dtype):
    model = parse_model(f"g (float x) => (y) {{ y = {cast} }}", 19, half=np.ones(1, np.float16))
    assert_array_equal(reference.run(model, {"x": 1 / 3}, dtype)["y"], dtype(rounded), strict=True)


@pytest.mark.parametrize("dtype", [*FLOATS, None])
@pytest.mark.parametrize(("input_size", "requested", "expected"), [(11, 13, 12), (10, 7, 7)])
def test_sizes_do_not_depend_on_working_dtype(input_size, requested, expected, dtype):
    """In float64, the first case would yield size 13 and the second case size 6."""
    model = parse_model(
        """g (float[N] x) => (size, resized) {
            shape = Shape(x)
            real = Cast<to = 1>(shape)
            scale = Div(requested, real)
            scaled = Mul(real, scale)
            size = Cast<to = 7>(scaled)
            resized = Resize(x, "", scale)
        }""",
        requested=np.float32([requested]),
    )
    results = reference.run(model, {"x": np.ones(input_size)}, dtype)
    assert results["size"] == len(results["resized"]) == expected


def test_rejects_float16_working_dtype():
    with pytest.raises(CnnxError, match="float32 or float64"):
        reference.Executor(parse_model("g (float x) => (y) { y = Neg(x) }"), np.float16)


@pytest.mark.parametrize("dtype", FLOATS)
def test_erf_is_accurate_to_rounding_error(dtype):
    tiny = np.logspace(-30, 0, 999)
    x = np.concatenate([np.linspace(-7, 7, 100_001), tiny, [np.inf, -np.inf, np.nan]]).astype(dtype)
    with np.errstate(invalid="ignore"):
        y = ops.Erf(x)
    assert y.dtype == dtype
    assert_allclose(y.astype(float), list(map(math.erf, x.tolist())), 3 * np.finfo(dtype).eps)


def test_long_strided_sum_has_small_rounding_error():
    x = np.full((1, 300_001, 4), 0.1, np.float32).transpose(0, 2, 1)
    assert_allclose(ops.GlobalAveragePool(x), 0.1, rtol=5e-6)


def test_ops_are_callable_directly_and_preserve_dtype():
    x = np.arange(16, dtype=np.float32).reshape(1, 1, 4, 4)
    features = ops.Relu(ops.Conv(x, np.ones((1, 1, 3, 3), np.float32), np.float32([-50])))
    pooled = ops.MaxPool(features, kernel_shape=[2, 2], strides=[2, 2])
    y = ops.Gemm(ops.Flatten(pooled), np.float32([[1, -2]]), np.float32([0, 1]))
    assert_array_equal(y, np.float32([[40, -79]]), strict=True)

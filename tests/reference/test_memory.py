import numpy as np
import pytest

from cnnx.reference import Executor, ops
from tests.reference.model_builders import parse_model
from tools.benchmark.reference import compute_max_live_bytes, measure_peak_bytes


def test_intermediates_are_freed_after_last_use():
    nodes = " ".join(f"v{index + 1} = Neg(v{index})" for index in range(20))
    executor = Executor(parse_model(f"g (double[N] v0) => (v20) {{ {nodes} }}"))
    feeds = {"v0": np.ones(2**18)}
    assert compute_max_live_bytes(executor, feeds) == 2 * feeds["v0"].nbytes
    assert measure_peak_bytes(lambda: executor.run(feeds)) < 2.5 * feeds["v0"].nbytes


def test_weights_are_upcast_individually():
    weights = {f"w{index}": np.eye(512, dtype=np.float32) for index in range(10)}
    nodes = " ".join(f"v{index + 1} = MatMul(v{index}, w{index})" for index in range(10))
    executor = Executor(parse_model(f"g (float[512] v0) => (v10) {{ {nodes} }}", **weights))
    feeds = {"v0": np.ones(512)}
    executor.run(feeds)
    assert measure_peak_bytes(lambda: executor.run(feeds)) < 3 * weights["w0"].nbytes


@pytest.mark.parametrize("group", [1, 16])
@pytest.mark.parametrize("sizes", [(512, 512), (1, 2**18), (2**18,), (4, 256, 256)])
def test_large_convolution_peak_memory_is_near_output_size(sizes, group):
    x = np.ones((1, 16, *sizes), np.float32)
    w = np.ones((16, 16 // group, *[3] * len(sizes)), np.float32)
    assert (
        measure_peak_bytes(lambda: ops.Conv(x, w, group=group, auto_pad="SAME_UPPER"))
        < 1.5 * x.nbytes
    )

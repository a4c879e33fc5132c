import gzip
import struct
import tracemalloc

import numpy as np
import pytest

import cnnx
from cnnx.data import Samples
from cnnx.tensor_spec import TensorSpec
from tests.model_builders import save_identity_model, save_text_model


def _encode_idx(array):
    return struct.pack(f">4B{array.ndim}I", 0, 0, 8, array.ndim, *array.shape) + array.tobytes()


WRITERS = {
    "npy": lambda file, array: np.save(file, array),
    "fortran": lambda file, array: np.save(file, np.asfortranarray(array)),
    "big-endian": lambda file, array: np.save(file, array.astype(">i2")),
    "npz": lambda file, array: np.savez(file, array),
    "compressed": lambda file, array: np.savez_compressed(file, array),
    "idx": lambda file, array: file.write(_encode_idx(array)),
    "idx.gz": lambda file, array: file.write(gzip.compress(_encode_idx(array), 1)),
}


def _write_array(path, file_format, array):
    with path.open("wb") as file:
        WRITERS[file_format](file, array)
    return path


@pytest.mark.parametrize("count", [3, 3000], ids=["eager", "lazy"])
@pytest.mark.parametrize("file_format", WRITERS)
def test_detects_format_by_content(tmp_path, file_format, count):
    array = np.random.default_rng(0).integers(0, 256, (count, 500), np.uint8)
    path = _write_array(tmp_path / "DATA.BIN", file_format, array)
    np.testing.assert_array_equal(
        cnnx.run(save_identity_model(tmp_path, "N, 500"), path)["y"], array
    )


@pytest.mark.parametrize("count", [3, 3000])
@pytest.mark.parametrize("file_format", WRITERS)
def test_rejects_truncated_file_without_writing_output(tmp_path, file_format, count):
    array = np.random.default_rng(0).integers(0, 256, (count, 500), np.uint8)
    path = _write_array(tmp_path / "data", file_format, array)
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(cnnx.CnnxError, match=r"Cannot read .*data"):
        cnnx.run(save_identity_model(tmp_path, "N, 500"), path, tmp_path / "out.npz")
    assert sorted(file.name for file in tmp_path.iterdir()) == ["data", "identity.onnx"]


def test_rejects_pickled_array(tmp_path):
    np.save(tmp_path / "objects.npy", np.array([{}], object))
    with pytest.raises(cnnx.CnnxError, match="pickled"):
        cnnx.read_arrays(tmp_path / "objects.npy")


def test_rejects_oversized_header_before_reading_data(tmp_path):
    (tmp_path / "huge.gz").write_bytes(
        gzip.compress(struct.pack(">4B3I", 0, 0, 8, 3, *[1 << 20] * 3))
    )
    with pytest.raises(cnnx.CnnxError, match="over 2 GiB"):
        Samples.from_data(tmp_path / "huge.gz")


@pytest.mark.parametrize("file_format", ["npy", "compressed"])
def test_stream_memory_is_bounded(tmp_path, file_format):
    array = np.zeros((8192, 1000), np.float32)
    path, model = (
        _write_array(tmp_path / "data", file_format, array),
        save_identity_model(tmp_path, "N, 1000"),
    )
    stream = cnnx.Stream(model, path, tmp_path / "out.npz")
    tracemalloc.start()
    count = sum(len(results.samples) for results in stream)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert count == len(array)
    assert peak < array.nbytes / 4


@pytest.mark.parametrize(
    ("shape", "data_shape", "expected_shape"),
    [
        ("N, 4, 5, 1", (2, 4, 5), (2, 4, 5, 1)),
        ("N, 1, 4, 5", (2, 4, 5), (2, 1, 4, 5)),
        ("N, 4, 5", (4, 5), (1, 4, 5)),
        ("6", (6,), (6,)),
        ("6", (3, 6), (3, 6)),
        ("L", (7,), (7,)),
    ],
)
def test_inserts_missing_unit_axes(tmp_path, shape, data_shape, expected_shape):
    data = np.random.default_rng(0).normal(size=data_shape).astype("float32")
    actual = cnnx.run(save_identity_model(tmp_path, shape), data)["y"]
    np.testing.assert_array_equal(actual, data.reshape(expected_shape), strict=True)


@pytest.mark.parametrize(
    ("dtype", "data", "message"),
    [
        ("float", np.zeros((2, 5, 5)), r"x: float32\[N, 4, 5, 3\] .* shape \[2, 5, 5\]"),
        ("float", np.zeros((2, 3, 4, 5)), "Move the channels last"),
        ("float", np.zeros((0, 4, 5, 3)), "is empty"),
        ("float", np.zeros((1, 4, 5, 3), complex), "float32.* dtype complex128"),
        ("float", np.full((1, 4, 5, 3), 1e300), "cannot hold the float64 value 1e"),
        ("int32", np.full((1, 4, 5, 3), 0.5), "int32.* cannot hold the float64 value 0.5"),
        ("uint8", np.full((1, 4, 5, 3), -1), "uint8.* cannot hold the int64 value -1"),
    ],
)
def test_invalid_data_error_reports_expected_and_actual(tmp_path, dtype, data, message):
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.run(save_identity_model(tmp_path, "N, 4, 5, 3", dtype), data)


def test_matches_arrays_to_inputs_by_name_then_position(tmp_path):
    signature = "(float[N, 1] a, float[N, 1] b) => (float[N, 1] y)"
    model = save_text_model(tmp_path / "m.onnx", signature, "y = Sub(a, b)")
    five, two = np.full((3, 1), 5.0), np.full((3, 1), 2.0)
    np.savez(tmp_path / "named.npz", labels=five, b=two, a=five)
    stream = cnnx.Stream(model, tmp_path / "named.npz")
    assert [results.outputs["y"].tolist() for results in stream] == [[[3]] * 3]
    assert stream.notes == ["Arrays that match no input: labels."]
    assert cnnx.run(model, [two, five])["y"].tolist() == [[-3]] * 3
    with pytest.raises(cnnx.CnnxError, match="3 for 'a', 2 for 'b'"):
        cnnx.run(model, [five, two[:2]])
    with pytest.raises(cnnx.CnnxError, match=r"1 array.* 2 input"):
        cnnx.run(model, five)


@pytest.mark.parametrize(("shape", "count"), [((9, 8, 3), 1), ((2, 9, 8, 3), 2)])
def test_height_axis_is_not_treated_as_batch_axis(shape, count):
    spec = TensorSpec("x", np.dtype("float32"), ("x_height", "x_width", 3))
    feeds = Samples.from_data(np.zeros(shape)).match_inputs([spec])
    assert [batch["x"].shape for batch in feeds.iterate_feeds(iter([4] * 9))] == [(9, 8, 3)] * count


def test_concatenates_files_for_single_input(tmp_path):
    data = np.arange(10.0).reshape(5, 2)
    np.save(tmp_path / "a.npy", data[:3])
    np.savetxt(tmp_path / "b.csv", data[3:], delimiter=",")
    actual = cnnx.run(
        save_identity_model(tmp_path, "N, 2"), [tmp_path / "a.npy", tmp_path / "b.csv"], batch=2
    )
    np.testing.assert_array_equal(actual["y"], data)

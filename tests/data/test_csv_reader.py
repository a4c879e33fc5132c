import re

import numpy as np
import pytest

import cnnx
from cnnx.data import delimited_text
from tests.model_builders import save_identity_model

ROWS = [[1.5, -2.25, 3.0], [0.5, 1000.0, -0.125]]


def _write_file(directory, content):
    path = directory / "input.TXT"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        "1.5,-2.25,3\n0.5,1e3,-.125",
        "\ufeff1.5,-2.25,3\r\n0.5,1000,-0.125\r\n\r\n",
        "1.5,-2.25,3\r0.5,1000,-0.125\r",
        "1,5;-2,25;3\n0,5;1000;-0,125\n",
        "1.5\t-2.25\t3\n0.5\t1000\t-0.125\n",
        "# from numpy.savetxt\n  1.5  -2.25 3\n0.5 1.0E+03 -0.125\n",
        '"1.5", "-2.25" , "3"\n,,\n0.5,1000,-0.125,\n',
        "Recording 7\n\nleft,middle,right\n1.5,-2.25,3\n0.5,1000,-0.125\n",
        ",0,1,2\n0,1.5,-2.25,3\n1,0.5,1000,-0.125\n",
        "0,1,2\n1.5,-2.25,3\n0.5,1000,-0.125\n",
    ],
)
def test_reads_all_csv_dialects(tmp_path, content):
    outputs = cnnx.run(save_identity_model(tmp_path, "N, 3"), _write_file(tmp_path, content))
    assert outputs["y"].tolist() == ROWS


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("1,2,3\n4,5\n", "Line 2 .* has 2 values"),
        ("1,2,3\n4,,6\n", "Line 2, column 2"),
        ("1,2,3\n#N/A,5,6\n", "Line 2, column 1 .* '#N/A'"),
        ("#DIV/0!,2,3\n4,5,6\n", "Line 1, column 1 .* '#DIV/0!'"),
        ("1,oops,3\n4,5,6\n", "Line 1, column 2 .* 'oops'"),
        ("1.234,5;2;3\n", "both periods and commas"),
        ('1,"2,000",3\n', "Line 1, column 2 .* '2,000'"),
        ("1,2,3,7\n", r"float32\[N, 3\] does not accept 1 row of 4 values"),
        ("left,middle,right\n", "no numeric rows"),
        ("1,2,3\n".encode("utf-16"), "not UTF-8"),
        (b"\x00\x01\x02\x03", "is not a .npy"),
    ],
)
def test_rejects_invalid_table_with_error_location(tmp_path, content, message):
    with pytest.raises(cnnx.CnnxError, match=message):
        cnnx.run(save_identity_model(tmp_path, "N, 3"), _write_file(tmp_path, content))


def test_reports_skipped_header(tmp_path):
    stream = cnnx.Stream(save_identity_model(tmp_path, "N, 2"), _write_file(tmp_path, "a,b\n1,2\n"))
    assert re.match("Skipped the header of .* up to line 1", stream.notes[0])


@pytest.mark.parametrize(
    ("shape", "content", "expected_shape"),
    [
        ("L", "0.5\n1\n2\n3\n", (4,)),
        ("4", "0.5,1,2,3\n", (4,)),
        ("N, 4, 1", "0.5\n1\n2\n3\n", (1, 4, 1)),
        ("N, 2, 2", "0.5,1,2,3\n", (1, 2, 2)),
        ("N, 2, 2", "0.5,1\n2,3\n", (1, 2, 2)),
    ],
)
def test_reads_sequence_from_row_or_column(tmp_path, shape, content, expected_shape):
    actual = cnnx.run(save_identity_model(tmp_path, shape), _write_file(tmp_path, content))["y"]
    assert actual.tolist() == np.reshape([0.5, 1, 2, 3], expected_shape).tolist()


def test_rejects_line_above_length_limit(tmp_path):
    path = _write_file(tmp_path, b"1," * (delimited_text.MAX_LINE_CHARACTERS // 2 + 1))
    with pytest.raises(cnnx.CnnxError, match="a line of over"):
        cnnx.run(save_identity_model(tmp_path, "N, 3"), path)


@pytest.mark.parametrize(
    ("content", "line"),
    [
        ("a,b,c\nNA,NA,3\n4,5,6\n", 2),
        ("a,b,c\nnull,N/A,?\n4,5,6\n", 2),
        ("NA,NA,3\n4,5,6\n", 1),
        ("NA NA 3\n4 5 6\n", 1),
        ("a;b;c\n-;unknown;3\nx;y;1\n4;5;6\n", 2),
        (",a,b,c\nfirst,x,y,3\nsecond,4,5,6\n", 2),
    ],
)
def test_row_with_missing_values_is_not_dropped_as_header(tmp_path, content, line):
    with pytest.raises(cnnx.CnnxError, match=f"Line {line}, column 1 "):
        cnnx.run(save_identity_model(tmp_path, "N, 3"), _write_file(tmp_path, content))


@pytest.mark.parametrize(
    ("dtype", "content", "expected"),
    [
        ("int64", "1234567890123456789,1\n", [[1234567890123456789, 1]]),
        ("int64", "id;n\n1;2,0\n-9007199254740993;3\n", [[1, 2], [-9007199254740993, 3]]),
        ("uint64", "18446744073709551615,1\n", [[2**64 - 1, 1]]),
        ("double", "1e30,0.5\n", [[1e30, 0.5]]),
    ],
)
def test_large_values_are_exact(tmp_path, dtype, content, expected):
    outputs = cnnx.run(save_identity_model(tmp_path, "N, 2", dtype), _write_file(tmp_path, content))
    assert outputs["y"].tolist() == expected


def test_large_integers_stay_exact_when_tables_are_concatenated(tmp_path):
    (tmp_path / "small.csv").write_text("1,2\n")
    data = [tmp_path / "small.csv", _write_file(tmp_path, "9007199254740993,3\n")]
    outputs = cnnx.run(save_identity_model(tmp_path, "N, 2", "int64"), data, tmp_path / "y.csv")
    assert outputs["y"].tolist() == [[1, 2], [2**53 + 1, 3]]
    assert "9007199254740993" in (tmp_path / "y.csv").read_text()


def test_rejects_integer_rounded_by_spreadsheet(tmp_path):
    with pytest.raises(cnnx.CnnxError, match="Write every value as an integer literal"):
        cnnx.run(
            save_identity_model(tmp_path, "N, 2", "int64"), _write_file(tmp_path, "1.23457E+18,1\n")
        )

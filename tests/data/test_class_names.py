import pytest

import cnnx
from cnnx.data.class_names import MAX_FILE_BYTES, read_class_names


def _write_file(directory, text):
    path = directory / "names.TXT"
    path.write_bytes(text.encode())
    return path


@pytest.mark.parametrize(
    "content",
    [
        "cat\nsea lion\nété\n",
        "\ufeffcat \r\nsea lion\r\nété\r\n\r\n",
        "cat, sea lion, été",
        '"cat"\n"sea lion"\n"été"\n',
        "0 cat\n1 sea lion\n2 été\n",
        "2: sea lion\n1: cat\n3: été\n",
        "id;name\n0;cat\n1;sea lion\n2;été\n",
        'Model 7\nname,id\ncat,0.0\nété,2.0\n"sea\nlion",1.0\n',
        "index,display_name,mid\n0,cat,/m/1\n1,sea lion,/m/2\n2,été,/m/3\n",
        '["cat", "sea lion", "été"]',
        '{"0": ["n1", "cat"], "2": ["n3", "été"], "1": ["n2", "sea lion"]}',
        '{\n "été": 2,\n "cat": 0,\n "sea lion": 1\n}',
    ],
)
def test_reads_all_class_name_formats(tmp_path, content):
    assert read_class_names(_write_file(tmp_path, content)) == ["cat", "sea lion", "été"]


@pytest.mark.parametrize(
    "names", [["20 km/h", "30 km/h"], ["0", "1", "2"], ["tench, Tinca", "cod"]]
)
def test_does_not_split_names_with_numbers_or_commas(tmp_path, names):
    assert read_class_names(_write_file(tmp_path, "\n".join(names))) == names


def test_rejects_table_with_two_name_columns(tmp_path):
    with pytest.raises(cnnx.CnnxError, match="several columns"):
        read_class_names(_write_file(tmp_path, "0,cat,chat\n1,dog,chien\n"))


def test_rejects_file_above_size_limit(tmp_path):
    with pytest.raises(cnnx.CnnxError, match="over 16 MiB"):
        read_class_names(_write_file(tmp_path, "1," * (MAX_FILE_BYTES // 2 + 1)))

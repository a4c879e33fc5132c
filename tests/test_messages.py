"""Tests of the formatting of options, commands and sizes in messages."""

import shlex
import subprocess
import sys

import pytest

from cnnx.messages import IS_COMMAND_LINE, format_option, format_size, quote_argument


@pytest.mark.parametrize(
    ("arguments", "flag", "keyword"),
    [
        (["max_drop"], "--max-drop", "`max_drop`"),
        (["metric", "top1"], "--metric top1", "metric='top1'"),
        (["trust", True], "--trust", "trust=True"),
        (["optimize", False], "--no-optimize", "optimize=False"),
    ],
)
def test_option_is_formatted_for_caller(arguments, flag, keyword):
    assert format_option(*arguments) == keyword
    with IS_COMMAND_LINE.set(True):
        assert format_option(*arguments) == flag


@pytest.mark.parametrize("argument", ["my model.h5", "x=?,28,28", "a&b|c", "it's", "k=[1, 2]", ""])
def test_common_argument_has_double_quotes_for_cmd_exe(argument):
    assert quote_argument(argument) == f'"{argument}"'
    assert shlex.split(quote_argument(argument)) == [argument]


@pytest.mark.skipif(sys.platform == "win32", reason="it runs a POSIX shell")
@pytest.mark.parametrize("argument", ["$HOME", "`true`", 'a"b', "a\\b", "100%", "a!b", "é *", "~"])
def test_quoted_argument_reaches_program_unchanged(argument):
    command = f"printf %s {quote_argument(argument)}"
    assert subprocess.check_output(["sh", "-c", command], text=True) == argument


@pytest.mark.parametrize(
    ("argument", "expected"),
    [
        ("C:\\my models\\a.h5", '"C:\\my models\\a.h5"'),
        ("saved model\\", '"saved model\\\\"'),
        ("%PATH%", '""^%"PATH"^%""'),
        ('a"b', '"a""b"'),
    ],
)
def test_windows_argument_is_quoted_for_cmd_exe(argument, expected, monkeypatch):
    monkeypatch.setattr(sys, "platform", "win32")
    assert quote_argument(argument) == expected


@pytest.mark.parametrize(
    ("byte_count", "expected"),
    [(0, "0 B"), (999, "999 B"), (4321, "4.32 kB"), (999_999, "1 MB"), (2_280_000_000, "2.28 GB")],
)
def test_size_uses_largest_fitting_unit(byte_count, expected):
    assert format_size(byte_count) == expected

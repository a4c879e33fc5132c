"""Tests of the options and the output that all commands share."""

import io
import json
import re
import sys
from importlib.metadata import version

import numpy as np
import pytest

import cnnx
from cnnx.cli.console import Reporter
from cnnx.progress import ProgressEvent
from tests.model_builders import save_identity_model


def test_version_matches_package_metadata(cli):
    assert cnnx.__version__ == version("cnnx")
    assert cli("--version").stdout == f"cnnx {version('cnnx')}\n"


@pytest.mark.parametrize("command", [[], ["export"], ["quantize"]])
def test_short_help_flag_prints_help(cli, command):
    result = cli(*command, "-h")
    assert (result.exit_code, result.stdout) == (0, cli(*command, "--help").stdout)
    assert "Usage:" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["export"], "Missing argument"),
        (["verify", "m.onnx", "--sorce", "x"], "--sorce"),
        (["run", "m.onnx", "x.npy", "--top", "0"], "--top"),
        (["expor"], "No such command"),
        (["--unknown"], "No such option"),
    ],
)
def test_usage_error_is_json_under_json_flag(cli, arguments, message):
    result = cli(*arguments, "--json")
    assert result.exit_code == 2
    assert message in json.loads(result.stdout)["error"]
    assert cli(*arguments).stdout == ""


def test_error_names_flag_in_shell_and_keyword_in_python(cli, tmp_path):
    model, output = save_identity_model(tmp_path, "N, 2"), tmp_path / "out.onnx"
    result = cli("quantize", model, "-o", output, "--data", "x.npy", "--max-drop", "200")
    assert "--max-drop must be" in result.stderr
    with pytest.raises(cnnx.CnnxError, match=r"^`max_drop` must be"):
        cnnx.quantize(model, output, "x.npy", max_drop=200)


def test_progress_events_are_strings_with_counts(tmp_path):
    events = []
    model = save_identity_model(tmp_path, "N, 2")
    cnnx.run(model, np.zeros((5, 2), "float32"), batch=2, progress=events.append)
    assert events[-1] == "Running 5/5"
    assert {(event.stage, event.total) for event in events} == {("Running", 5)}


@pytest.mark.parametrize("is_terminal", [True, False])
def test_progress_is_bar_on_terminal_and_one_line_in_log(is_terminal, monkeypatch):
    monkeypatch.setenv("TTY_COMPATIBLE", str(int(is_terminal)))
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr(sys, "stderr", stderr := io.StringIO())
    reporter = Reporter(io.StringIO(), is_json=False)
    for completed in (1, 2):
        reporter.show_progress(ProgressEvent("Running", completed, 4))
    reporter.stop_progress()
    if is_terminal:
        assert re.search(r"Running.*2/4.*ETA", stderr.getvalue())
    else:
        assert stderr.getvalue() == "Running...\n"

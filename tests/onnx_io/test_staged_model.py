"""A failure during a write does not corrupt or delete existing files."""

import errno
import os
import resource
import signal
import subprocess
import sys

import onnx
import pytest

import cnnx
from cnnx.onnx_io import staged_model
from tests.helpers import ROOT
from tests.sources.model_files import LOGITS, assert_output_close

# The script overwrites a model, and receives SIGKILL before its nth file system operation.
KILL_SCRIPT = """
import itertools, os, signal, sys
from pathlib import Path
from cnnx.onnx_io import staged_model
from cnnx.onnx_io.loading import load_model

source, destination, limit = sys.argv[1:]
staged_model.MAX_INLINE_BYTES, staged_model._MIN_EXTERNAL_BYTES = int(limit), 64
model, countdown = load_model(source), 0

def kill_at_countdown(event, _):
    global countdown
    if event in ("open", "os.rename", "os.remove") and countdown:
        countdown -= 1
        if not countdown:
            os.kill(os.getpid(), signal.SIGKILL)

sys.addaudithook(kill_at_countdown)
for step in itertools.count(1):
    if not (child := os.fork()):
        countdown = step
        with staged_model.StagedModel(model, Path(destination)) as staged:
            staged.commit()
        os._exit(0)
    print(status := os.waitpid(child, 0)[1], flush=True)
    if not status or not sys.stdin.readline():
        break
"""


def read_files(directory):
    return {file: file.read_bytes() for file in directory.rglob("*") if file.is_file()}


@pytest.fixture(params=["inline", "external"])
def weights_layout(request, monkeypatch):
    if request.param == "external":
        monkeypatch.setattr(staged_model, "MAX_INLINE_BYTES", 0)
        monkeypatch.setattr(staged_model, "_MIN_EXTERNAL_BYTES", 64)


@pytest.mark.parametrize(
    ("model_format", "name"),
    [
        ("graph", "model.pb"),
        ("graph", "link"),
        ("keras2_json", "weights.h5"),
        ("checkpoint", "model.ckpt.index"),
        ("tf2_saved_model", "model/saved_model.pb"),
        ("tf2_saved_model", "model/variables/variables.data-00000-of-00001"),
    ],
)
def test_rejects_source_file_as_output(model_format, name, copied):
    source = copied(model_format)
    (source.parent / "link").symlink_to(source)
    before = read_files(source.parent)
    with pytest.raises(cnnx.CnnxError, match="is an input of this command"):
        cnnx.export(source, source.parent / name)
    assert read_files(source.parent) == before


@pytest.mark.parametrize("name", [".", "no/such.onnx", "file/m.onnx", "x" * 300, "loop"])
def test_rejects_unwritable_destination_before_loading(name, saved, tmp_path, cli):
    (tmp_path / "file").touch()
    (tmp_path / "loop").symlink_to("loop")
    result = cli("export", saved("graph"), "-o", tmp_path / name)
    assert result.exit_code == 2
    assert "Loading" not in result.stderr


def test_full_disk_preserves_existing_file(weights_layout, saved, out):
    source = saved("graph")
    cnnx.export(source, out, outputs="features")
    before, limits = read_files(out.parent), resource.getrlimit(resource.RLIMIT_FSIZE)

    def limit_file_size(stage):
        if stage == "Optimizing":
            resource.setrlimit(resource.RLIMIT_FSIZE, (200, limits[1]))

    try:
        with pytest.raises(cnnx.CnnxError, match=os.strerror(errno.EFBIG)):
            cnnx.export(source, out, progress=limit_file_size)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files(out.parent) == before


def test_interrupt_preserves_existing_file(weights_layout, saved, out, cli, monkeypatch):
    cnnx.export(saved("graph"), out, outputs="features")
    before, sync = read_files(out.parent), os.fsync

    def interrupt_last_write(descriptor):
        sync(descriptor)
        if any(file.is_file() for file in out.parent.glob(".cnnx-*")):
            signal.default_int_handler(signal.SIGINT, None)  # A background job ignores the signal.

    monkeypatch.setattr(os, "fsync", interrupt_last_write)
    assert cli("export", saved("graph"), "-o", out).exit_code == 130
    assert read_files(out.parent) == before


@pytest.mark.parametrize("limit", [0, staged_model.MAX_INLINE_BYTES])
def test_sigkill_at_any_step_leaves_complete_model(limit, saved, tmp_path, out, monkeypatch):
    cnnx.export(saved("graph"), new := tmp_path / "new.onnx")
    monkeypatch.setattr(staged_model, "MAX_INLINE_BYTES", 0)
    monkeypatch.setattr(staged_model, "_MIN_EXTERNAL_BYTES", 64)
    cnnx.export(saved("graph"), out, outputs="features")
    command = [sys.executable, "-c", KILL_SCRIPT, new, out, str(limit)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    output_names = []
    with subprocess.Popen(command, cwd=ROOT, text=True, bufsize=1, **pipes) as writer:
        while (status := int(writer.stdout.readline())) == signal.SIGKILL:
            output_names.append(onnx.load(out).graph.output[0].name)  # This also loads the weights.
            print(file=writer.stdin)
    assert status == 0
    assert output_names[:2] == ["features"] * 2
    assert_output_close(out, LOGITS)


def test_verifies_external_data_and_replaces_previous_file(saved, out, monkeypatch):
    monkeypatch.setattr(staged_model, "MAX_INLINE_BYTES", 0)
    monkeypatch.setattr(staged_model, "_MIN_EXTERNAL_BYTES", 64)
    cnnx.export(saved("graph"), out, outputs="features")
    report = cnnx.export(saved("graph"), out)
    (weights,) = set(out.parent.iterdir()) - {out}
    assert weights.name in report.notes[-1]
    assert_output_close(out, LOGITS)
    assert cnnx.verify(out, saved("graph")).passed

"""Run the manual's `sh` and `python` blocks: each page in order, in a copy of the checkout."""

import re
import runpy
import shlex
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from cnnx.cli import app
from cnnx.translate.registry import HANDLERS
from tools.docs import generate_reference
from tools.docs.code_blocks import PAGE_PATHS, ROOT, read_code_blocks

# The commands that install and test the checkout, which have run before this test.
SETUP = re.compile(
    r"(git clone|cd|uv (sync|add|pip|tool|venv)|(python -m )?(pip|venv|pytest)|\.ci/run)\b"
)


def _parse_commands(text):
    lines = (line.removeprefix("uv run ") for line in text.replace("\\\n", " ").splitlines())
    return [line for line in lines if shlex.split(line, comments=True) and not SETUP.match(line)]


def _run_command(line, monkeypatch):
    """Run `line` in this process where possible, since importing TensorFlow takes seconds."""
    program, *arguments = shlex.split(line, comments=True)
    needs_shell = any(re.search(r"[|<>*$&;]", word) for word in arguments)
    if program == "cnnx" and not needs_shell:
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0, f"{line}\n{result.output}"
    elif program == "python" and arguments[0].endswith(".py") and not needs_shell:
        monkeypatch.setattr(sys, "argv", arguments)
        runpy.run_path(arguments[0], run_name="__main__")
    else:
        python = shlex.quote(sys.executable)
        script = f'python() {{ {python} "$@"; }}; cnnx() {{ python -m cnnx "$@"; }}; {line}'
        result = subprocess.run(["bash", "-eo", "pipefail", "-c", script], capture_output=True)
        assert result.returncode == 0, f"{line}\n{result.stderr.decode()}"


@pytest.mark.parametrize("page", PAGE_PATHS, ids=lambda page: page.name)
def test_page_examples_run(page, tmp_path, monkeypatch, request):
    runnable = [block for block in read_code_blocks(page) if block.info in ("sh", "python")]
    if not runnable:
        pytest.skip("the page has nothing to run")
    for directory in ("models", "tools"):
        shutil.copytree(ROOT / directory, tmp_path / directory)
    monkeypatch.chdir(tmp_path)
    # An example registers a handler for BesselI0, which must not outlive this test.
    request.addfinalizer(lambda: HANDLERS.pop("BesselI0", None))
    namespace = {"__name__": "__main__"}
    for index, block in enumerate(runnable):
        if block.info == "python":
            script = tmp_path / f"block_{index}.py"  # AutoGraph reads a function's source.
            script.write_text(block.text, "utf-8")
            namespace = runpy.run_path(str(script), namespace, "__main__")
        else:
            for line in _parse_commands(block.text):
                _run_command(line, monkeypatch)


@pytest.mark.parametrize("page", PAGE_PATHS, ids=lambda page: page.name)
def test_link_targets_and_anchors_exist(page):
    for path, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", page.read_text("utf-8")
    ):
        target = page.parent / path if path else page
        assert target.exists(), path
        headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_reference_page_is_current():
    written = generate_reference.PAGE_PATH.read_text("utf-8")
    assert written == generate_reference.render_page(), (
        "Run `python -m tools.docs.generate_reference`."
    )

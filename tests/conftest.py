import os
import shutil
from functools import cache

import pytest
from typer.testing import CliRunner

import cnnx  # noqa: F401  Before onnxruntime and TensorFlow, which read its settings at import.
from cnnx.cli import app

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """Return the path of a model format, saved once. A test that modifies it uses `copied`."""
    from tests.sources.model_files import SAVERS

    return cache(lambda model_format: SAVERS[model_format](tmp_path_factory.mktemp(model_format)))


@pytest.fixture
def copied(saved, tmp_path):
    def copy_model(model_format):
        return (
            shutil.copytree(saved(model_format).parent, tmp_path / model_format)
            / saved(model_format).name
        )

    return copy_model


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.onnx"


@pytest.fixture
def cli():
    """Run the command line in this process. An exception other than an exit fails the test."""
    return lambda *arguments: CliRunner().invoke(
        app, list(map(str, arguments)), catch_exceptions=False
    )


@pytest.fixture(scope="module")
def browser():
    sync_api = pytest.importorskip("playwright.sync_api")
    if (chromium := shutil.which("chromium")) is None:
        pytest.skip("Chromium is not installed")
    with sync_api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium)


@pytest.fixture
def mock_cuda(monkeypatch):
    from tests.mock_cuda import install_mock_cuda

    yield from install_mock_cuda(monkeypatch)

import warnings

import pytest

from tests.sources.tflite.model_builder import ModelBuilder


@pytest.fixture
def builder():
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r"(?s).*tf\.lite\.Interpreter|Statistics")
        yield ModelBuilder()

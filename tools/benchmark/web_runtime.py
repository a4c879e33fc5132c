"""Load and time models on WebAssembly in Chromium, with onnxruntime-web or LiteRT.js."""

import json
import shutil
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from playwright.sync_api import Browser

from tools.browser import open_browser
from tools.environments import install_npm_packages

_DIRECTORY = Path(".cache", "web")
_SECONDS_PER_ROUND, _MIN_ROUND_COUNT = 0.05, 5


class LoadedModel(NamedTuple):
    call_index: int
    load_seconds: float
    output: np.ndarray


class WebPage:
    def __init__(self, browser: Browser, url: str):
        self.page = browser.new_page()
        self.page.goto(f"{url}/index.html")

    def load_model(
        self, path: Path, inputs: Sequence[np.ndarray], **options: object
    ) -> LoadedModel:
        """`options` are those of an onnxruntime-web session."""
        shutil.copy(path, _DIRECTORY / (url := f"model{path.suffix}"))
        files = [{"url": f"input{i}.bin", "shape": x.shape} for i, x in enumerate(inputs)]
        for file, x in zip(files, inputs, strict=True):
            x.astype("float32").tofile(_DIRECTORY / file["url"])
        arguments = {"url": url, "inputs": files, "options": options}
        index, seconds, output = self.page.evaluate("loadModel", arguments)
        return LoadedModel(index, seconds, np.array(json.loads(output), "float32"))

    def measure_latencies(
        self, models: Mapping[str, LoadedModel], total_seconds: float
    ) -> dict[str, list[float]]:
        """Return each model's seconds per call in interleaved rounds, timed inside the page."""
        names, deadline = list(models), time.monotonic() + total_seconds
        seconds: dict[str, list[float]] = {name: [] for name in names}
        while len(seconds[names[0]]) <= _MIN_ROUND_COUNT or time.monotonic() < deadline:
            for name in names:
                arguments = [models[name].call_index, _SECONDS_PER_ROUND]
                seconds[name].append(self.page.evaluate("timeCall", arguments))
            names.append(names.pop(0))
        return {name: rounds[1:] for name, rounds in seconds.items()}  # The first one compiles.


@contextmanager
def open_web_runtime() -> Iterator[Callable[[], WebPage]]:
    """Yield a function that opens a page. Close each page, since its memory never shrinks."""
    if not (_DIRECTORY / "node_modules").exists():
        _DIRECTORY.mkdir(parents=True, exist_ok=True)
        (_DIRECTORY / "package.json").write_text("{}")
        install_npm_packages(_DIRECTORY, "onnxruntime-web", "@litertjs/core")
    shutil.copy(Path(__file__).with_name("web_page.html"), _DIRECTORY / "index.html")
    with open_browser(_DIRECTORY) as (browser, url):
        yield partial(WebPage, browser, url)

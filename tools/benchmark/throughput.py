"""Measure images per second on a directory of JPEG files, from the file to the outputs.

No column includes loading the model, so `cnnx.run` is timed as the `Stream` that it iterates.
"""

import importlib.util
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime as ort
from PIL import Image, ImageOps

import cnnx
from cnnx.data.images import open_image_directory
from cnnx.data.parallel import count_usable_cores
from cnnx.metadata_keys import PIXEL_SCALE_KEY
from cnnx.runtime.latency import compute_speedup, interleave_calls
from cnnx.runtime.pipeline import MIN_BATCHES_PER_STREAM
from tools.benchmark.baselines import get_converted_path
from tools.benchmark.keras_export import CACHE_DIRECTORY, get_keras_export
from tools.benchmark.tables import MarkdownTable

# ConvNeXt is omitted because Keras's export of it does not load.
ZOO_NETWORKS = [
    *("mnist", "unet", "crnn", "vgg16", "resnet50", "mobilenet_v2", "mobilenet_v3_small"),
    *("efficientnet_b0", "densenet121"),
]
HELD_OUT_NETWORKS = ["segmenter", "resnet50_v2", "mobilenet_v3_large"]
_SCIKIT_IMAGE_PHOTOS = ("astronaut.png", "chelsea.png", "coffee.png", "rocket.jpg")
_PHOTO_SIZE, _JPEG_QUALITY = (500, 375), 90
_ROUND_COUNT, _SECONDS_PER_RUN = 3, 0.7
_SCRIPT_ROUND_COUNT = 9  # Further rounds of the two closest columns, whose ratio is the noisiest.
_KERAS_BATCH_SIZE = 32
# cnnx decodes a JPEG at a lower resolution for a small input, so its pixels differ slightly.
_MAX_RELATIVE_ERROR = 0.1

type DirectoryCall = Callable[[], np.ndarray]


def main(jobs: list[str], photos: Path | None, tune: bool) -> None:
    sources = _open_photos(photos)
    baseline_names = ["script", "Keras", "OpenVINO"]
    for names in [jobs] if jobs else [ZOO_NETWORKS, HELD_OUT_NETWORKS]:
        ratio_names = [f"cnnx / {name}" for name in baseline_names]
        table = MarkdownTable("Images per second", ["cnnx.run", *baseline_names], ratio_names)
        for name in names:
            with tempfile.TemporaryDirectory() as directory:
                count, calls = _create_calls(name, tune, sources, Path(directory))
                seconds = interleave_calls(calls, round_count=_ROUND_COUNT)
                pair = {key: calls[key] for key in ("cnnx", "script")}
                for key, times in interleave_calls(pair, round_count=_SCRIPT_ROUND_COUNT).items():
                    seconds[key] += times
            cells = [f"{count / statistics.median(times):.1f}" for times in seconds.values()]
            own, *others = seconds.values()
            table.add_row(name, cells, [compute_speedup(s, own[: len(s)]) for s in others])
        table.print_means()
        print()


class _StockModel:
    """Keras's export, with the loading code that a user would write for it."""

    def __init__(self, name: str, pixel_scale: str):
        self.name, (self.path, self.feeds) = name, get_keras_export(name)
        self.input_name, example = next(iter(self.feeds.items()))
        _, self.height, self.width, self.channels = example.shape
        self.is_scaled = pixel_scale == "-1..1"
        options = ort.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        self._session = ort.InferenceSession(self.path, options, ["CPUExecutionProvider"])

    def read_feeds(self, path: Path) -> dict[str, np.ndarray]:
        with Image.open(path) as image:
            converted = image.convert("RGB" if self.channels == 3 else "L")
        resized = converted.resize((self.width, self.height), Image.Resampling.BILINEAR)
        pixels = np.atleast_3d(np.asarray(resized, np.float32))[None]
        return self.feeds | {self.input_name: pixels / 127.5 - 1 if self.is_scaled else pixels}

    def run_script(self, paths: list[Path]) -> np.ndarray:
        """Decode with Pillow, and call one single-threaded session from a thread per core."""
        with ThreadPoolExecutor(count_usable_cores()) as pool:
            rows = pool.map(lambda path: self._session.run(None, self.read_feeds(path))[0], paths)
            return np.concatenate(list(rows))


def _create_calls(
    name: str, tune: bool, sources: list[Image.Image], directory: Path
) -> tuple[int, dict[str, DirectoryCall]]:
    """Fill `directory` with the photographs of one run; return their count and the calls."""
    model_path = _get_cnnx_export(name, tune)
    stock = _StockModel(name, cnnx.Session(model_path).metadata[PIXEL_SCALE_KEY])
    min_count = MIN_BATCHES_PER_STREAM * count_usable_cores()
    paths = _write_photos(sources, directory, min_count)
    start = time.perf_counter()
    expected = stock.run_script(paths)
    repeat_count = max(1, round(_SECONDS_PER_RUN / (time.perf_counter() - start)))
    paths = _write_photos(sources, directory, min_count * repeat_count)
    stream = cnnx.Stream(model_path, directory)
    calls: dict[str, DirectoryCall] = {
        "cnnx": lambda: next(iter(stream.join([batch.outputs for batch in stream]).values())),
        "script": lambda: stock.run_script(paths),
        "Keras": _bind_keras(stock, paths),
        "OpenVINO": _bind_openvino(stock, paths),
    }
    for runtime in ("cnnx", "OpenVINO"):
        error = np.linalg.norm(calls[runtime]()[:min_count] - expected) / np.linalg.norm(expected)
        if not error < _MAX_RELATIVE_ERROR:
            raise SystemExit(
                f"{name}: {runtime} differs from the script by {error:.2g} (relative)."
            )
    return len(paths), calls


def _bind_keras(stock: _StockModel, paths: list[Path]) -> DirectoryCall:
    import tensorflow as tf

    from tools.model_zoo import networks

    def read_image(path: tf.Tensor) -> tf.Tensor:
        image = tf.io.decode_jpeg(tf.io.read_file(path), stock.channels)
        pixels = tf.image.resize(image, (stock.height, stock.width))  # Keras's default.
        return pixels / 127.5 - 1 if stock.is_scaled else pixels

    # Its time does not depend on the weights, so they are not calibrated.
    model = (networks.ZOO | networks.HELD_OUT | networks.DEVELOPMENT_NETWORKS)[stock.name]()
    dataset = tf.data.Dataset.from_tensor_slices(list(map(str, paths)))
    dataset = dataset.map(read_image, tf.data.AUTOTUNE).batch(_KERAS_BATCH_SIZE)
    dataset = dataset.prefetch(tf.data.AUTOTUNE)
    return lambda: model.predict(dataset, verbose=0)


def _bind_openvino(stock: _StockModel, paths: list[Path]) -> DirectoryCall:
    import openvino as ov

    core = ov.Core()
    try:
        model = core.read_model(stock.path)
    except Exception:  # It rejects tf2onnx's loops, so it converts such a model itself.
        model = core.read_model(get_converted_path(stock.name, "xml"))
    model.reshape({index: list(array.shape) for index, array in enumerate(stock.feeds.values())})
    config = {
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "THROUGHPUT",
        "ENABLE_CPU_PINNING": False,
    }
    # Two requests per core, so that one is ready when another ends.
    queue = ov.AsyncInferQueue(core.compile_model(model, "CPU", config), 2 * count_usable_cores())
    rows: dict[int, np.ndarray] = {}
    queue.set_callback(lambda request, i: rows.update({i: request.get_output_tensor().data.copy()}))

    def run_queue() -> np.ndarray:
        with ThreadPoolExecutor(count_usable_cores()) as pool:
            for index, feeds in enumerate(pool.map(stock.read_feeds, paths)):
                queue.start_async(list(feeds.values()), index)
        queue.wait_all()
        return np.concatenate([rows[index] for index in range(len(paths))])

    return run_queue


def _open_photos(directory: Path | None) -> list[Image.Image]:
    if directory is not None:
        paths = list(map(Path, open_image_directory(directory).paths[:100]))
    elif package := importlib.util.find_spec("skimage"):
        paths = [Path(str(package.origin)).with_name("data") / n for n in _SCIKIT_IMAGE_PHOTOS]
    else:
        raise SystemExit("Pass --photos DIRECTORY, or install scikit-image for its photographs.")
    return [Image.open(path).convert("RGB") for path in paths]


def _write_photos(sources: list[Image.Image], directory: Path, count: int) -> list[Path]:
    paths = [directory / f"{index:05}.jpg" for index in range(count)]
    for index, (path, source) in enumerate(zip(paths, itertools.cycle(sources))):
        if index < len(sources):
            ImageOps.fit(source, _PHOTO_SIZE).save(path, quality=_JPEG_QUALITY)
        else:
            paths[index % len(sources)].copy(path)
    return paths


def _get_cnnx_export(name: str, tune: bool) -> Path:
    path = CACHE_DIRECTORY / f"{name}.{'tuned' if tune else 'cnnx'}.onnx"
    if not path.exists():
        command = [sys.executable, "-m", __name__, name, str(path)]
        subprocess.run(command, check=True, capture_output=True)
    return path


def _write_cnnx_export(name: str, path: Path) -> None:
    from tools.model_zoo import networks

    model, (example,) = networks.build_network(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    pixel_scale = "-1..1" if example.min() < 0 else "0..255"
    tuning = {"tune": True, "threads": 1} if ".tuned" in path.suffixes else {}  # As in a stream.
    cnnx.export(model, path, pixel_scale=pixel_scale, **tuning)


if __name__ == "__main__":
    _write_cnnx_export(sys.argv[1], Path(sys.argv[2]))

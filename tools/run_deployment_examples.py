"""Run the unmodified examples of docs/deploying.md on a default and a tuned export.

    python -m tools.run_deployment_examples [python] [browser] [node] [ray]

Each example runs in a separate environment, and its scores are compared with Keras's. All examples
require uv. The browser and Node.js examples also require Node.js 26, and the first Chromium. Those
two run files with preprocessing, on images of other sizes than the network's.
"""

import argparse
import json
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

import numpy as np
import onnx_ir as ir
from PIL import Image

import cnnx
from cnnx.data.processing_record import ProcessingRecord
from cnnx.onnx_io.serialization import serialize_model
from cnnx.passes.finalize_names import finalize_model
from cnnx.processing.assembly import add_processing, extract_network
from cnnx.tuning import search_space
from cnnx.tuning.rewrites.apply_winograd import apply_winograd
from tools.browser import open_browser
from tools.docs.code_blocks import ROOT, read_code_blocks
from tools.environments import create_venv, find_program, install_npm_packages, run_command

OLD_ONNXRUNTIME = "1.20.1"
OLD_PYTHON = ">=3.10,<3.14"  # The versions for which OLD_ONNXRUNTIME has wheels.
DIGITS = ROOT / "models" / "sample_digits.npy"
TOLERANCE = 1e-4  # Relative to the maximum score.
CLASS_NAMES = [f"digit {index}" for index in range(10)]

# Each runtime's name, and a function that returns the scores of the ten sample digits.
type Runtimes = Iterator[tuple[str, Callable[[], np.ndarray]]]


def set_up_python(directory: Path) -> Runtimes:
    def get_scores(python: Path) -> np.ndarray:
        run_command(directory, python, "predict.py")
        return np.load(directory / "scores.npy")

    for python in (
        create_venv(directory / "new", "onnxruntime", "numpy"),
        create_venv(directory / "old", f"onnxruntime=={OLD_ONNXRUNTIME}", "numpy", base=OLD_PYTHON),
    ):
        yield f"onnxruntime {_get_version(python, 'onnxruntime')}", partial(get_scores, python)


def set_up_browser(directory: Path) -> Runtimes:
    def get_scores() -> np.ndarray:
        rows = []
        with browser.new_context() as context:  # A new context has no cached model.
            page = context.new_page()
            page.on("pageerror", lambda error: print(error, file=sys.stderr))
            page.goto(f"{url}/index.html")
            for image in sorted(directory.glob("photos/*")):
                page.locator("output").evaluate("output => output.value = ''")
                page.locator("input:enabled").set_input_files(image)
                rows.append(_parse_ranking(page.locator("output:not(:empty)").inner_text()))
        return np.array(rows)

    version = install_npm_packages(directory, "onnxruntime-web")
    with open_browser(directory) as (browser, url):
        yield f"onnxruntime-web {version} in Chromium {browser.version}", get_scores


def set_up_node(directory: Path) -> Runtimes:
    def get_scores() -> np.ndarray:
        lines = run_command(directory, node, "classify.mjs", *sorted(directory.glob("photos/*")))
        return np.array(list(map(_parse_ranking, lines.splitlines())))

    node = find_program("node")
    version = install_npm_packages(directory, "onnxruntime-node", "sharp")
    yield f"onnxruntime-node {version} on Node.js {run_command(directory, node, '-v')}", get_scores


def _parse_ranking(text: str) -> list[float]:
    """Convert a JSON list of [label, score] to the scores in class order."""
    scores = dict(json.loads(text))
    return [scores[name] for name in CLASS_NAMES]


_CLUSTER_SCRIPT = """
import os, subprocess, sys
import ray
from ray.cluster_utils import Cluster

cluster = Cluster(initialize_head=True, head_node_args={"num_cpus": 0, "include_dashboard": False})
try:
    for _ in range(2):
        cluster.add_node(num_cpus=2)
    environment = os.environ | {"RAY_ADDRESS": cluster.address}
    subprocess.run([sys.executable, "score.py"], env=environment, check=True)
    ray.init(cluster.address)
    actors = ray._private.state.actors().values()
    nodes = {actor["Address"]["NodeID"] for actor in actors if "Scorer" in actor["ActorClassName"]}
    assert len(nodes) == 2, f"Expected scorers on 2 nodes, not {len(nodes)}."
finally:
    ray.shutdown()
    cluster.shutdown()
"""


def set_up_ray(directory: Path) -> Runtimes:
    def get_scores() -> np.ndarray:
        shutil.rmtree(directory / "scores", ignore_errors=True)
        run_command(directory, python, "-c", _CLUSTER_SCRIPT, **variables)
        lines = (
            line for file in directory.glob("scores/*") for line in file.read_text().splitlines()
        )
        rows = sorted(map(json.loads, lines), key=lambda row: row["path"])
        return np.array([row["scores"] for row in rows])

    # Ray Data imports typing_extensions, but does not declare that dependency on Python 3.14.
    python = create_venv(
        directory / "ray", "ray[data]", "typing-extensions", "onnxruntime", "pillow"
    )
    run_command(
        directory, find_program("uv"), "pip", "install", "--python", python, "--no-deps", ROOT
    )
    # Without this file in $HOME, Ray queries cloud metadata services, even with usage reporting
    # disabled.
    (directory / "ray_bootstrap_config.yaml").write_text("{}")
    variables = {
        "HOME": str(directory),
        "RAY_TMPDIR": str(directory),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Loopback addresses only, on any system.
    }
    yield f"Ray {_get_version(python, 'ray')} on two worker nodes", get_scores


APPS = {"python": set_up_python, "browser": set_up_browser, "node": set_up_node, "ray": set_up_ray}
CLASSIFIER_APPS = ("browser", "node")  # These load classifier.onnx, and the others model.onnx.


def _get_version(python: Path, package: str) -> str:
    script = f"from importlib.metadata import version; print(version('{package}'))"
    return run_command(python.parent, python, "-c", script)


def _export_models(directory: Path, has_processing: bool) -> dict[Path, np.ndarray]:
    """Return Keras's scores by exported path. digits.keras is too narrow to gain from tuning."""
    import keras
    from keras import layers

    from tools.model_zoo.networks import randomize_and_calibrate_weights

    keras.utils.set_random_seed(0)
    x = image = keras.Input((28, 28, 1), name="image")
    x = layers.Rescaling(1 / 255)(x)
    for width in (256, 256, 128):
        x = layers.Conv2D(width, 3, padding="same", activation="relu")(x)
    wide = keras.Model(image, layers.Dense(10, name="digit")(layers.Flatten()(x)))
    randomize_and_calibrate_weights(wide)
    digits = keras.saving.load_model(ROOT / "models" / "digits.keras")
    pixels, options, suffix = np.load(DIGITS).astype("float32"), {}, ""
    if has_processing:
        photos = (Image.open(path).convert("F") for path in sorted(directory.glob("photos/*")))
        pixels = np.stack([p.resize((28, 28), Image.Resampling.BILINEAR) for p in photos])[
            ..., None
        ]
        options = {"image_input": True, "softmax": True, "top": 10, "classes": CLASS_NAMES}
        suffix = " with processing"
    default, tuned = directory / f"default{suffix}.onnx", directory / f"tuned{suffix}.onnx"
    cnnx.export(digits, default, **options)
    cnnx.export(wide, tuned, **options)
    _force_winograd(tuned)
    wide_scores = keras.ops.softmax(wide(pixels)) if has_processing else wide(pixels)
    return {default: np.asarray(digits(pixels)), tuned: np.asarray(wide_scores)}


def _force_winograd(path: Path) -> None:
    """Apply 2-D and 1-D Winograd directly, since the choices of --tune depend on timing."""
    model = ir.load(path)
    record = ProcessingRecord.from_metadata(model.metadata_props)
    model = extract_network(model, record)
    (first, first_options), (second, second_options) = search_space.enumerate_algorithms(
        model, batch=1
    ).items()
    model = apply_winograd(model, {first: first_options[0], second: second_options[-1]})
    finalize_model(model, ["digit"], {})
    path.write_bytes(serialize_model(add_processing(model, record)))
    assert {"Gather", "Concat"} <= {node.op_type for node in model.graph}


def _write_examples(directory: Path) -> None:
    """Write the example sources and their input files to `directory`."""
    for block in read_code_blocks(ROOT / "docs" / "deploying.md"):
        if name := block.info.partition(" file=")[2]:
            (directory / name).write_text(block.text, "utf-8")
    (directory / "package.json").write_text("{}")
    shutil.copy(DIGITS, directory)
    (directory / "images").mkdir()
    (directory / "photos").mkdir()
    for digit, pixels in enumerate(np.load(DIGITS)):
        image = Image.fromarray(pixels[..., 0])
        image.save(directory / "images" / f"{digit}.png")
        image.resize((28 + 17 * digit, 28 + 11 * digit)).save(directory / "photos" / f"{digit}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("apps", nargs="*", help=f"any of {', '.join(APPS)}; default: all")
    names = parser.parse_args().apps or list(APPS)
    if unknown := set(names) - set(APPS):
        parser.error(f"unknown app: {', '.join(unknown)}")
    all_passed = True
    with tempfile.TemporaryDirectory() as temporary_path:
        directory = Path(temporary_path)
        _write_examples(directory)
        export_models = cache(partial(_export_models, directory))
        print("| Runtime | File | Max error | |\n|---|---|---|---|")
        runtimes = ((name, *entry) for name in names for entry in APPS[name](directory))
        for name, runtime, get_scores in runtimes:
            has_processing = name in CLASSIFIER_APPS
            for file, expected in export_models(has_processing).items():
                shutil.copy(
                    file, directory / ("classifier.onnx" if has_processing else "model.onnx")
                )
                actual = get_scores().reshape(expected.shape)
                error = np.abs(actual - expected).max() / np.abs(expected).max()
                status = "ok" if error < TOLERANCE else "MISMATCH"
                all_passed &= status == "ok"
                print(f"| {runtime} | {file.stem} | {error:.0e} | {status} |", flush=True)
    sys.exit(not all_passed)


if __name__ == "__main__":
    main()

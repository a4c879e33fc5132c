"""Export a model above protobuf's 2 GiB limit, and report the peak memory."""

import argparse
import math
import multiprocessing
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnxruntime as ort

_WIDTH = 4096
_LAYER_BYTES = 4 * _WIDTH**2
_IMAGES = np.random.default_rng(0).uniform(-1, 1, (2, 16, 16, 3)).astype("float32")


def save_model(path: Path, depth: int) -> None:
    """Save the model and its outputs, so that the exported file can be checked without cnnx."""
    import keras

    keras.utils.set_random_seed(0)
    head = [keras.layers.Conv2D(16, 3, padding="same"), keras.layers.Flatten()]
    body = [
        keras.layers.Dense(_WIDTH, "relu", kernel_initializer="he_uniform") for _ in range(depth)
    ]
    model = keras.Sequential([keras.Input(_IMAGES.shape[1:]), *head, *body])
    model.save(path) if path.suffix else model.export(path, verbose=False)
    np.save(path.with_name("expected.npy"), model(_IMAGES))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gib", type=float, default=2.1)
    parser.add_argument("--format", choices=["keras", "saved_model"], default="keras")
    parser.add_argument("--directory", type=Path, help="with space for twice the weights")
    options = parser.parse_args()
    depth = math.ceil(options.gib * 2**30 / _LAYER_BYTES)
    with tempfile.TemporaryDirectory(dir=options.directory) as scratch:
        source = Path(scratch, "model.keras" if options.format == "keras" else "model")
        output = Path(scratch, "model.onnx")
        saver = multiprocessing.get_context("spawn").Process(
            target=save_model, args=(source, depth)
        )
        saver.start()
        saver.join()
        start = time.perf_counter()
        export = subprocess.Popen([sys.executable, "-m", "cnnx", "export", source, "-o", output])
        _, status, usage = os.wait4(export.pid, 0)
        if status:
            sys.exit("The export failed.")
        seconds, weights = time.perf_counter() - start, depth * _LAYER_BYTES
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        session = ort.InferenceSession(output, providers=["CPUExecutionProvider"])
        (actual,) = session.run(None, {session.get_inputs()[0].name: _IMAGES})
        expected = np.load(Path(scratch, "expected.npy"))
        np.testing.assert_allclose(actual, expected, atol=1e-4 * abs(expected).max())
    print(
        f"{weights / 2**30:.2f} GiB of weights: {seconds:.0f} s, peak memory "
        f"{peak / 2**30:.2f} GiB, {peak / weights:.1f} times the weights"
    )


if __name__ == "__main__":
    main()

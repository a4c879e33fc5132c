"""Small ONNX networks and images for the tests of preprocessing and post-processing."""

import numpy as np

from tests.model_builders import save_text_model

CLASSES = ["ant", "bee", "cat", "dog", "éland"]


def draw_images(height, width, channels=3, count=2):
    shape = count, height, width, channels
    return np.random.default_rng(shape).integers(0, 256, shape, np.uint8)


def save_identity_network(path, shape, dtype="float"):
    return save_text_model(path, f"({dtype}[{shape}] x) => ({dtype}[{shape}] y)")


def save_classifier(path, last_op="Identity", class_count=5, first_op="Identity"):
    """Its input is float[N, 12, 16, 3]. Zero padding makes a folded offset inexact."""
    rng = np.random.default_rng(0)
    return save_text_model(
        path,
        f"(float[N, 12, 16, 3] x) => (float[N, {class_count}] y)",
        f"""a = {first_op}(x)
        b = Transpose<perm = [0, 3, 1, 2]>(a)
        c = Conv<pads = [1, 1, 1, 1]>(b, kernel)
        d = Relu(c)
        e = GlobalAveragePool(d)
        f = Flatten(e)
        logits = MatMul(f, matrix)
        y = {last_op}(logits)""",
        kernel=rng.normal(size=(16, 3, 3, 3)).astype("float32") / 5,
        matrix=rng.normal(size=(16, class_count)).astype("float32"),
    )

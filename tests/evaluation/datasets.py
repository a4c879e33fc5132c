"""Tiny models and image directories whose predictions are known."""

import numpy as np
from PIL import Image

from cnnx.data.processing_record import ProcessingRecord
from tests.model_builders import save_text_model

COLORS = {"blue": (0, 0, 200), "green": (0, 200, 0), "red": (200, 0, 0)}


def save_score_model(path, shape, body="y = Identity(x)", output=None, metadata=None, **weights):
    """Save a model whose input is its scores, so that a test chooses the predictions."""
    signature = f"(float[N, {shape}] x) => ({output or f'float[N, {shape}] y'})"
    return save_text_model(path, signature, body, metadata, **weights)


def save_color_classifier(path, channels=(2, 1, 0), classes=None):
    """Class i is predicted if `channels[i]` is the brightest. The default is in sorted order."""
    return save_text_model(
        path,
        "(float[N, 3, 8, 8] x) => (float[N, 3] y)",
        "p = GlobalAveragePool(x) f = Flatten(p) z = MatMul(f, w) y = Softmax(z)",
        {"cnnx.pixel_scale": "0..1"}
        | ProcessingRecord(classes=classes, scores_output=classes and "y").to_metadata(),
        w=4 * np.eye(3, dtype="float32")[:, channels],
    )


def save_image(path, color):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.new("RGB", (12, 10), color).save(path)


def save_color_directory(directory):
    """Save three images for each class, and one more red image in the class green."""
    for name, color in COLORS.items():
        for index in range(3):
            save_image(directory / name / f"{name}{index}.png", color)
    save_image(directory / "green" / "wrong.png", COLORS["red"])
    return directory

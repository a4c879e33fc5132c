import keras
import numpy as np
import pytest
from keras import layers, ops

import cnnx
from tests.helpers import run_onnxruntime
from tests.model_builders import save_text_model

BOUNDS = {
    name: np.int64([value])
    for name, value in {"zero": 0, "one": 1, "two": 2, "last": -1, "end": 2**62}.items()
}


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = MaxPool<kernel_shape = [3], pads = [1, 1]>(x)", "length"),
        ('y = MaxPool<kernel_shape = [2], auto_pad = "SAME_UPPER">(x)', "length"),
        ("y = MaxPool<kernel_shape = [3]>(x)", "y_dim2"),
        ("p = Pad(x, pads)\ny = AveragePool<kernel_shape = [3]>(p)", "length"),
        ("p = Pad(x, pads)\ny = Slice(p, one, last, two)", "length"),
        # A length of 1 becomes 2.
        ("s = Slice(x, one, last, two)\ny = Pad(s, pads)", "y_dim2"),
        ("r = Resize(x, , scales)\ny = MaxPool<kernel_shape = [2], strides = [2]>(r)", "length"),
        # An odd length becomes even.
        ("p = MaxPool<kernel_shape = [2], strides = [2]>(x)\ny = Resize(p, , scales)", "y_dim2"),
        ("y = Slice(x, zero, end, two, two)", "y_dim2"),
    ],
)
def test_axis_shares_a_name_only_if_provably_equal(tmp_path, out, body, expected):
    constants = BOUNDS | {"pads": np.int64([0, 0, 1] * 2), "scales": np.float32([1, 1, 2])}
    signature = "(float[?, 2, length] x) => (float[?, 2, ?] y)"
    report = cnnx.optimize(save_text_model(tmp_path / "in.onnx", signature, body, **constants), out)
    assert report.inputs[0].shape == ("batch", 2, "length")
    assert report.outputs[0].shape == ("batch", 2, expected)


def test_exported_axis_names_hold_at_every_size(out):
    image = keras.Input((None, None, 4))
    outputs = {
        "same": layers.Conv2D(2, 3, padding="same")(image),
        "half": layers.MaxPooling2D()(image),
        "half_too": layers.Conv2D(2, 2, 2)(image),
        "rounded_up": layers.Conv2D(2, 3, 2, "same")(image),
        "cropped": layers.CenterCrop(4, 4)(image),
        "flat": ops.reshape(layers.Resizing(2, 2)(image), (-1, 4)),
    }
    outputs["regrouped"] = ops.reshape(outputs["flat"] * 2, (-1, 16))
    report = cnnx.export(keras.Model(image, outputs), out)
    shapes = {spec.name: spec.shape for spec in report.outputs}
    assert shapes["same"] == ("batch", "height", "width", 2)
    assert shapes["half"][:3] == shapes["half_too"][:3] != shapes["rounded_up"][:3]
    assert shapes["cropped"][0] == shapes["regrouped"][0] == "batch" != shapes["flat"][0]
    for shape in ((1, 5, 8, 4), (3, 6, 7, 4)):
        sizes = dict(zip(report.inputs[0].shape, shape, strict=True))
        for spec, y in zip(report.outputs, run_onnxruntime(out, np.ones(shape, "f")), strict=True):
            for dim, size in zip(spec.shape, y.shape, strict=True):
                assert sizes.setdefault(dim, size) == size

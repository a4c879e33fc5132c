"""Test TFLite_Detection_PostProcess against LiteRT."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import cnnx
from tests.helpers import run_onnxruntime
from tests.sources.tflite.model_builder import run_litert

BOX_COUNT = 40
OPTIONS = {"max_detections": 6, "max_classes_per_detection": 1, "num_classes": 3}
OPTIONS |= {"nms_score_threshold": 0.5, "nms_iou_threshold": 0.4}
OPTIONS |= {"y_scale": 10.0, "x_scale": 8.0, "h_scale": 5.0, "w_scale": 4.0}


def add_detector(builder, dtype, score_count, options):
    is_float = dtype == "float32"
    scales = [{} if is_float else {"scale": scale} for scale in (1 / 64, 1 / 256)]
    anchors = builder.rng.integers(64, 160, (BOX_COUNT, 4)) / (256 if is_float else 1)
    inputs = [
        builder.add_input((1, BOX_COUNT, 6), dtype, zero_point=128, **scales[0]),
        builder.add_input((1, BOX_COUNT, score_count), dtype, **scales[1]),
        builder.add_constant(anchors, dtype, **scales[1]),
    ]
    outputs = [builder.add_output(()) for _ in range(4)]
    content = flexbuffers.Dumps(OPTIONS | options)
    builder.add_operator("TFLite_Detection_PostProcess", inputs, outputs, content)


@pytest.mark.parametrize(
    ("dtype", "score_count", "options"),
    [
        ("float32", 4, {}),
        ("uint8", 3, {"nms_score_threshold": 0.0}),
        ("float32", 3, {"max_classes_per_detection": 2}),
        ("float32", 2, {"max_classes_per_detection": 3, "num_classes": 1}),
        ("float32", 3, {"use_regular_nms": True, "max_classes_per_detection": 2}),
        ("uint8", 4, {"use_regular_nms": True, "detections_per_class": 3}),
    ],
)
def test_detections_match_litert(builder, dtype, score_count, options, tmp_path, out):
    add_detector(builder, dtype, score_count, options)
    cnnx.export(source := builder.write_model(tmp_path), out)
    classes_per_detection = (OPTIONS | options)["max_classes_per_detection"]
    width = min(classes_per_detection, (OPTIONS | options)["num_classes"])
    # Many scores are equal. Up to 128, the best equal the threshold; up to 64, all are below it.
    for max_score in (224, 128, 64):
        encodings = builder.rng.integers(0, 256, (1, BOX_COUNT, 6))
        scores = 32 * builder.rng.integers(0, max_score // 32 + 1, (1, BOX_COUNT, score_count))
        if classes_per_detection > 1:  # LiteRT's order of a box's equal scores is unspecified.
            scores = scores - np.arange(score_count)
        arrays = (encodings, scores) if dtype == "uint8" else (encodings / 64 - 2, scores / 256)
        arrays = [array.astype(dtype) for array in arrays]
        *actual, actual_count = run_onnxruntime(out, *arrays)
        *expected, expected_count = run_litert(source, *arrays)
        np.testing.assert_array_equal(actual_count, expected_count, strict=True)
        rows = np.arange(6 * classes_per_detection)
        is_written = rows < expected_count
        if not options.get("use_regular_nms"):
            detections, ranks = np.divmod(rows, classes_per_detection)
            is_written = (detections < expected_count) & (ranks < width)
        for y, expected_y in zip(actual, expected, strict=True):
            assert y.shape == expected_y.shape and not y[0, ~is_written].any()
            np.testing.assert_allclose(y[0, is_written], expected_y[0, is_written], atol=1e-6)


@pytest.mark.parametrize("option", [{"max_detections": 1 << 30}, {"num_classes": 9}])
def test_rejects_invalid_options(builder, option, tmp_path, out):
    add_detector(builder, "float32", 4, option)
    with pytest.raises(cnnx.CnnxError, match=next(iter(option))):
        cnnx.export(builder.write_model(tmp_path), out)

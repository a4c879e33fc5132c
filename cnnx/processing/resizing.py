"""Resize uint8[batch, height, width, channels] images to a network's size, in ONNX ops.

Sizes are int64[2] values of height and width. Integer arithmetic makes them equal on all runtimes.
"""

import onnx_ir as ir

from cnnx.data.processing_record import ImageInput, Interpolation, ResizeMode
from cnnx.graphs.builder import Builder

_FLOAT, _INT64 = ir.DataType.FLOAT, ir.DataType.INT64
_SPATIAL_AXES = [1, 2]


def emit_resize(op: Builder, x: ir.Value, image: ImageInput) -> ir.Value:
    """Return float32 pixels in 0..255. An image of the network's size is not resampled."""
    if not image.is_resized:
        return op.Cast(x, to=_FLOAT)
    size = op.Shape(x, start=1, end=3)
    target = _emit_target_size(op, size, image)
    if image.resize is ResizeMode.STRETCH and image.interpolation is not Interpolation.NEAREST:
        return _emit_resampling(op, x, target, image)  # Resize only copies if the size is equal.
    cast, resize = (
        Builder(ir.Graph([], [], nodes=[], name=n), op.layers) for n in ("cast", "resize")
    )
    cast.graph.outputs.append(cast.Cast(x, to=_FLOAT))
    resize.graph.outputs.append(_emit_resize_mode(resize, x, size, target, image))
    for branch in (cast, resize):
        branch.graph.outputs[0].shape = ir.Shape([None] * 4)
    is_equal = op.Equal(op.ReduceMax(op.Abs(op.Sub(size, target)), keepdims=0), 0)
    y = op.If(is_equal, then_branch=cast.graph, else_branch=resize.graph)
    y.dtype = _FLOAT
    return y


def _emit_target_size(op: Builder, size: ir.Value, image: ImageInput) -> ir.Value:
    """If the network fixes only one axis, preserve the aspect ratio."""
    if image.height and image.width:
        return op.constant([image.height, image.width])
    axis, static_size = (0, image.height) if image.height else (1, image.width)
    sizes = op.Cast(size, to=_FLOAT)
    scaled = op.Round(op.Div(op.Mul(sizes, static_size), op.Gather(sizes, [axis])))
    return op.Cast(op.Max(scaled, 1), to=_INT64)


def _emit_resize_mode(
    op: Builder, x: ir.Value, size: ir.Value, target: ir.Value, image: ImageInput
) -> ir.Value:
    if image.resize is ResizeMode.CENTER_CROP:
        return _emit_center_crop(op, x, size, target, image)
    if image.resize is ResizeMode.LETTERBOX:
        return _emit_letterbox(op, x, size, target, image)
    return _emit_resampling(op, x, target, image)


def _emit_center_crop(
    op: Builder, x: ir.Value, size: ir.Value, target: ir.Value, image: ImageInput
) -> ir.Value:
    """Crop to the target's aspect ratio and resize, as Keras's `crop_to_aspect_ratio` does."""
    limit = op.Div(op.Mul(op.Gather(size, [1, 0]), target), [image.width, image.height])
    crop = _emit_at_least_one(op, op.Where(op.Less(limit, size), limit, size))
    start = op.Div(op.Sub(size, crop), 2)
    return _emit_resampling(
        op, op.Slice(x, start, op.Add(start, crop), _SPATIAL_AXES), target, image
    )


def _emit_letterbox(
    op: Builder, x: ir.Value, size: ir.Value, target: ir.Value, image: ImageInput
) -> ir.Value:
    """Fit the image inside the target and center it on black, as `resize_with_pad` does."""
    assert image.height and image.width
    # The exact fitted size is the fraction `numerator / denominator`.
    numerator = op.Mul(size, image.height * image.width)
    denominator = _emit_at_least_one(op, op.ReduceMax(op.Mul(size, [image.width, image.height])))
    fitted = _emit_at_least_one(op, op.Div(numerator, denominator))
    before = op.Div(op.Sub(op.Mul(target, denominator), numerator), op.Mul(denominator, 2))
    after = op.Sub(op.Sub(target, fitted), before)
    pads = op.Concat([0], before, [0, 0], after, [0], axis=0)
    return op.Pad(_emit_resampling(op, x, fitted, image), pads)


def _emit_at_least_one(op: Builder, sizes: ir.Value) -> ir.Value:
    return op.Where(op.Less(sizes, 1), 1, sizes)  # Max takes integers only from opset 12.


def _emit_resampling(op: Builder, x: ir.Value, target: ir.Value, image: ImageInput) -> ir.Value:
    if image.interpolation is Interpolation.NEAREST:
        return op.Cast(_emit_nearest(op, x, target), to=_FLOAT)
    channels = [image.channels] if image.channels else op.Shape(x, start=3)
    sizes = op.Concat(op.Shape(x, end=1), target, channels, axis=0)
    # Pillow normalizes the filter over the pixels inside the image.
    is_antialiased = image.interpolation is Interpolation.ANTIALIASED
    attributes = {"antialias": 1, "exclude_outside": 1} if is_antialiased else {}
    return op.Resize(op.Cast(x, to=_FLOAT), None, None, sizes, mode="linear", **attributes)


def _emit_nearest(op: Builder, x: ir.Value, target: ir.Value) -> ir.Value:
    """Use TensorFlow's float32 arithmetic. Resize would select another pixel at some ties."""
    counts = op.Cast(target, to=_FLOAT)
    steps = op.Div(op.Cast(op.Shape(x, start=1, end=3), to=_FLOAT), counts)
    for index, axis in enumerate(_SPATIAL_AXES):
        centers = op.Range(0.5, op.Gather(counts, index), 1)
        x = op.Gather(x, op.Cast(op.Mul(centers, op.Gather(steps, index)), to=_INT64), axis=axis)
    return x

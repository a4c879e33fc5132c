"""Convert uint8[batch, height, width, channels] images to the image input of a network."""

from typing import Any

import numpy as np
import onnx_ir as ir

from cnnx.data.pixel_scale import (
    IDENTITY_SCALE,
    SCALE_CHOICES,
    ImageLayout,
    PixelScale,
    UnknownPixelScaleError,
)
from cnnx.data.processing_record import ImageInput, Interpolation, ProcessingRecord, ResizeMode
from cnnx.errors import CnnxError
from cnnx.graphs.builder import Builder
from cnnx.graphs.io_specs import get_feed_inputs, get_spec
from cnnx.graphs.values import get_dims, is_float
from cnnx.messages import format_option
from cnnx.processing.resizing import emit_resize
from cnnx.processing.step_model import NETWORK_INPUT, PREPROCESSING_LAYER, build_step_model
from cnnx.state import parse_state


def plan_image_input(
    network: ir.Model,
    pixel_scale: str | None,
    resize: ResizeMode | None,
    interpolation: Interpolation | None,
) -> ImageInput:
    value = _select_image_input(network)
    spec, layout = get_spec(value), get_layout(value)
    if pixel_scale is None and spec.dtype != np.uint8:
        raise UnknownPixelScaleError(
            f"{format_option('image_input', True)} requires the range of input {spec}, which the "
            f"model does not record. Set {format_option('pixel_scale')} to {SCALE_CHOICES}."
        )
    text = str(pixel_scale or IDENTITY_SCALE)
    extremes = np.repeat([[0], [255]], layout.channels or 1, axis=1)
    bounds = np.rint(PixelScale.parse(text).apply(extremes, -1))
    if not is_float(value):
        limits = np.iinfo(spec.dtype)
        if bounds.min() < limits.min or bounds.max() > limits.max or np.ptp(bounds) < 127:
            example = "-128..127" if spec.dtype == np.int8 else IDENTITY_SCALE
            raise CnnxError(f"Input {spec} cannot hold pixels scaled as {text}. Try {example}.")
    return ImageInput(
        spec.name,
        layout.height,
        layout.width,
        layout.channels,
        resize or ResizeMode.STRETCH,
        interpolation or Interpolation.ANTIALIASED,
        text,
    )


def _select_image_input(network: ir.Model) -> ir.Value:
    state_names = {variable.input for variable in parse_state(network.metadata_props)}
    specs = {v: get_spec(v) for v in get_feed_inputs(network) if v.name not in state_names}
    images = [v for v, s in specs.items() if s.dtype.kind in "fiu" and ImageLayout.from_spec(s)]
    images = [value for value in images if len(specs[value].shape or ()) == 4] or images
    if len(images) != 1:
        advice = "Omit that option"
        if not images:
            advice += f", or declare the shape with {format_option('shape', 'NAME=N,224,224,3')}"
        raise CnnxError(
            f"{format_option('image_input', True)} requires exactly one input that is shaped like "
            f"an image of 1, 3 or 4 channels, but the model has {len(images)}: "
            f"{'; '.join(map(str, specs.values()))}. {advice}."
        )
    return images[0]


def get_layout(network_input: ir.Value) -> ImageLayout:
    if (layout := ImageLayout.from_spec(get_spec(network_input))) is None:
        raise CnnxError(f"The input {get_spec(network_input)} is not shaped like an image.")
    return layout


def get_image_value(network: ir.Model, record: ProcessingRecord) -> ir.Value:
    assert record.image is not None
    name = record.get_network_name(record.image.name)
    return next(value for value in network.graph.inputs if value.name == name)


def get_channel_scale(image: ImageInput) -> tuple[np.ndarray, np.ndarray, bool]:
    """Return the factor and the offset, in the network's channel order, and whether that is BGR."""
    scale = PixelScale.parse(image.pixel_scale)
    return np.array(scale.factor), np.array(scale.offset), scale.is_bgr


def to_image_shape(shape: tuple[Any, ...], layout: ImageLayout) -> tuple[Any, ...]:
    """Convert a shape of the network's input to (batch, height, width, channels)."""
    if layout.channel_axis is None:
        return (*shape, 1)
    batch, *sizes = (1, *shape)[-4:]
    return (batch, *sizes) if layout.channel_axis == -1 else (batch, *sizes[1:], sizes[0])


def build_preprocessing(network: ir.Model, record: ProcessingRecord) -> ir.Model:
    """Return a model whose output, NETWORK_INPUT, is the image input of `network`."""
    image = record.image
    assert image is not None
    target = get_image_value(network, record)
    layout, dims = get_layout(target), get_dims(target) or ()
    batch, height, width, channels = to_image_shape(dims, layout)
    if image.is_resized:
        # onnxruntime assumes that axes with one name have one size.
        values = (*network.graph.inputs, *network.graph.outputs)
        used = {dim for value in values for dim in get_dims(value) or ()}
        height, width = (f"{'image_' * (name in used)}{name}" for name in ("height", "width"))
    shape = ir.Shape([dim or None for dim in (batch, height, width, channels)])
    x = ir.Value(name=image.name, type=ir.TensorType(ir.DataType.UINT8), shape=shape)

    def emit_outputs(op: Builder) -> dict[str, ir.Value]:
        y = _emit_scale(op, emit_resize(op, x, image), image)
        if layout.channel_axis == -3:
            y = op.Transpose(y, perm=[0, 3, 1, 2])
        if len(dims) == 3:
            y = op.Squeeze(y, [3 if layout.channel_axis is None else 0])
        y = op.cast(y if is_float(target) else op.Round(y), target.dtype)
        y.shape = target.shape and target.shape.copy()
        return {NETWORK_INPUT: y}

    return build_step_model(PREPROCESSING_LAYER, x, emit_outputs, network.opset_imports[""])


def _emit_scale(op: Builder, x: ir.Value, image: ImageInput) -> ir.Value:
    factor, offset, is_bgr = get_channel_scale(image)
    if image.is_scale_folded:  # The weights apply the factor and the channel order.
        factor, offset = np.ones(1), (offset / factor)[:: -1 if is_bgr else 1]
    elif is_bgr:
        x = op.Gather(x, [2, 1, 0], axis=3)
    if (factor != 1).any():
        x = op.Mul(x, _emit_row(op, factor, x, image))
    return op.Add(x, _emit_row(op, offset, x, image)) if offset.any() else x


def _emit_row(op: Builder, values: np.ndarray, x: ir.Value, image: ImageInput) -> ir.Value:
    """Tile per-channel `values` along the width, since a broadcast of 3 elements is very slow."""
    values = values.astype(np.float32)
    if values.size == 1:
        return op.constant(values.reshape(()))
    if image.width:
        return op.constant(np.tile(values, (image.width, 1)))
    return op.Tile(values[None], op.Concat(op.Shape(x, start=2, end=3), [1], axis=0))

"""Build and match common configurations of Resize, Transpose, Conv and Pad nodes."""

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from cnnx.graphs import values
from cnnx.graphs.builder import Builder

# With other attributes, onnxruntime does not run an equivalent Resize in the NCHWc layout.
NEAREST_ATTRIBUTES = {
    "mode": "nearest",
    "nearest_mode": "floor",
    "coordinate_transformation_mode": "asymmetric",
}
_BLOCKED_COORDINATES = ("half_pixel", "asymmetric", "align_corners")
INT64_MAX = np.iinfo(np.int64).max  # As a Slice bound, it selects the end of an axis.


def build_nearest_resize(op: Builder, x: ir.Value, factors: Sequence[float]) -> ir.Value:
    """Repeat each element along each axis by the integer in `factors`."""
    return op.Resize(x, None, np.array(factors, "float32"), **NEAREST_ATTRIBUTES)


def get_nearest_scales(node: ir.Node) -> list[int] | None:
    """Return the integer scales of `node` if it matches the output of `build_nearest_resize`."""
    if node.op_type != "Resize" or values.get_attributes(node) != NEAREST_ATTRIBUTES:
        return None
    scales = values.get_constant(values.get_optional_input(node, 2))
    if scales is None or not scales.size or (scales != scales.round()).any():
        return None
    return scales.astype(int).tolist()


def get_bilinear_scales(node: ir.Node) -> list[int] | None:
    """Return the integer spatial scales of a bilinear Resize of an NCHW feature map."""
    scales = values.get_constant(values.get_optional_input(node, 2))
    attrs = values.get_attributes(node)
    if scales is None or scales.size != 4 or attrs.get("mode") != "linear" or "axes" in attrs:
        return None
    if attrs.get("coordinate_transformation_mode", "half_pixel") not in _BLOCKED_COORDINATES:
        return None
    is_integral = (scales == scales.round()).all() and (scales[:2] == 1).all()
    return scales[2:].astype(int).tolist() if is_integral else None


def move_channels_last(op: Builder, x: ir.Value) -> ir.Value:
    return op.Transpose(x, perm=[0, *range(2, values.get_rank(x) or 0), 1])


def move_channels_first(op: Builder, x: ir.Value) -> ir.Value:
    last = (values.get_rank(x) or 0) - 1
    return op.Transpose(x, perm=[0, last, *range(1, last)])


def is_strided(node: ir.Node) -> bool:
    return any(stride > 1 for stride in values.get_attribute(node, "strides", ()))


def build_depthwise_conv(
    op: Builder, x: ir.Value, taps: np.ndarray, bias: ir.Value | None = None, **attrs: np.ndarray
) -> ir.Value:
    """Build a depthwise Conv that applies the kernel `taps` to every channel."""
    channels = int((values.get_dims(x) or ())[1])
    weights = np.tile(taps.astype("float32"), (channels, 1, *[1] * taps.ndim))
    return op.Conv(x, weights, bias, group=channels, kernel_shape=taps.shape, **attrs)


def build_pointwise_conv(
    op: Builder, image: ir.Value, matrix: np.ndarray, bias: np.ndarray | None = None
) -> ir.Value:
    """Build a 1x1 Conv that multiplies the channels at each spatial position by `matrix`."""
    return op.Conv(image, matrix.T[..., None, None].copy(), bias, kernel_shape=[1, 1])


def get_pad_widths(pad: ir.Node) -> np.ndarray | None:
    """Return the constant pads of `pad` with shape (2, rank): begin pads, then end pads."""
    pads, rank = values.get_integers(pad.inputs[1]), values.get_rank(values.get_input(pad, 0))
    axes_input = values.get_optional_input(pad, 3)
    axes = list(range(rank or 0)) if axes_input is None else values.get_integers(axes_input)
    if pads is None or rank is None or axes is None:
        return None
    widths = np.zeros((2, rank), "int64")
    widths[:, axes] = np.reshape(pads, (2, -1))
    return widths

"""Handlers for HSV color conversion and adjustment."""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.translate.registry import TfNode, register_handler


def _split_channels(op: Builder, image: ir.Value) -> list[ir.Value]:
    return op.Split(image, axis=-1, num_outputs=3, outputs=3)


def _wrap_hue(op: Builder, x: ir.Value) -> ir.Value:
    return op.Sub(x, op.Floor(x))


def _to_hsv(op: Builder, image: ir.Value) -> tuple[ir.Value, ir.Value, ir.Value]:
    red, green, blue = _split_channels(op, image)
    value = op.Max(red, green, blue)
    chroma = op.Sub(value, op.Min(red, green, blue))
    saturation = op.Where(op.Greater(value, 0), op.Div(chroma, value), 0)

    def emit_hue(a: ir.Value, b: ir.Value, start: int) -> ir.Value:
        return op.Add(op.Div(op.Sub(a, b), chroma), start)

    hue = op.Where(op.Equal(green, value), emit_hue(blue, red, 2), emit_hue(red, green, 4))
    hue = op.Where(op.Equal(red, value), emit_hue(green, blue, 0), hue)
    return op.Where(op.Greater(chroma, 0), _wrap_hue(op, op.Div(hue, 6)), 0), saturation, value


def _to_rgb(op: Builder, hue: ir.Value, saturation: ir.Value, value: ir.Value) -> ir.Value:
    distance = op.Abs(op.Sub(op.Mul(hue, 6), [3, 2, 4]))
    saturated = op.Clip(op.Add(op.Mul(distance, [1, -1, -1]), [-1, 2, 2]), 0, 1)
    return op.Mul(op.Add(op.Sub(1, saturation), op.Mul(saturation, saturated)), value)


@register_handler("RGBToHSV")
def translate_rgb_to_hsv(op: Builder, node: TfNode, image: ir.Value) -> ir.Value:
    return op.Concat(*_to_hsv(op, image), axis=-1)


@register_handler("HSVToRGB")
def translate_hsv_to_rgb(op: Builder, node: TfNode, image: ir.Value) -> ir.Value:
    return _to_rgb(op, *_split_channels(op, image))


@register_handler("AdjustSaturation")
def translate_saturation(op: Builder, node: TfNode, image: ir.Value, scale: ir.Value) -> ir.Value:
    hue, saturation, value = _to_hsv(op, image)
    return _to_rgb(op, hue, op.Clip(op.Mul(saturation, scale), 0, 1), value)


@register_handler("AdjustHue")
def translate_adjust_hue(op: Builder, node: TfNode, image: ir.Value, delta: ir.Value) -> ir.Value:
    # Interpolate between the minimum and maximum channel, which is valid for negative pixels too.
    hue, _, high = _to_hsv(op, image)
    low, one = op.Min(*_split_channels(op, image)), op.constant(1, image.dtype)
    saturated = _to_rgb(op, _wrap_hue(op, op.Add(hue, delta)), one, one)
    return op.Add(low, op.Mul(saturated, op.Sub(high, low)))

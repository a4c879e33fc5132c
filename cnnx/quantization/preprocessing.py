"""Apply exact rewrites that adapt a float graph to onnxruntime's integer kernels."""

import onnx_ir as ir

from cnnx.graphs.builder import Builder
from cnnx.graphs.op_helpers import get_nearest_scales
from cnnx.graphs.values import get_constant, get_dims, get_input, get_producer, get_rank
from cnnx.passes.matchers.arithmetic import match_batch_norm
from cnnx.passes.ort_cpu.pad_channels import ChannelGroup, pad_channels
from cnnx.passes.rewriting import ModelPass, RewritePass, Rule
from cnnx.passes.simplification import convert_crop_to_slice

_DEPTHWISE_BLOCK_SIZE = 16
_MIN_PADDED_CHANNELS = 8
_MIN_TILED_WIDTH = 14


def prepare_int8_model(model: ir.Model) -> None:
    rules = [Rule(("BatchNormalization",), _lower_batch_norm), Rule(("Mul",), _tile_scale)]
    RewritePass([*rules, convert_crop_to_slice.RULE])(model)
    ModelPass(pad_channels, _compute_channel_padding)(model)


def _compute_channel_padding(channels: ChannelGroup) -> int:
    """Pad for the fast kernels: depthwise Convs need a multiple of 16 channels, others of 4."""
    is_depthwise = any(conv.group > 1 for conv in channels.producers.values())
    should_pad = channels.count >= _MIN_PADDED_CHANNELS and (is_depthwise or channels.count % 4)
    return -channels.count % _DEPTHWISE_BLOCK_SIZE if should_pad else 0


def _lower_batch_norm(op: Builder, node: ir.Node) -> ir.Value | None:
    """Replace a BatchNormalization, which has no integer kernel, by a depthwise 1x1 Conv."""
    if (get_rank(get_input(node, 0)) or 0) < 3 or (affine := match_batch_norm(node)) is None:
        return None
    x, scale, shift = affine
    return op.Conv(x, scale[:, None], shift.ravel(), group=len(scale))


def _tile_scale(op: Builder, node: ir.Node) -> ir.Value | None:
    """Tile the per-channel scale of a Mul along the width only.

    A broadcast calls its kernel once per contiguous run, and one pixel is too short a run.
    Expanding the scale to every pixel, as the float pipeline does, copies more than necessary.
    """
    for index in (0, 1):
        x, scale = get_input(node, index), get_input(node, 1 - index)
        resize, shape = get_producer(scale, "Resize"), get_dims(x) or ()
        if resize and (get_nearest_scales(resize) or [])[:2] == [1, 1]:
            scale = get_input(resize, 0)
        if len(shape) != 4 or shape != get_dims(node.outputs[0]) or get_constant(scale) is not None:
            continue
        if (get_dims(scale) or ())[1:] == (shape[1], 1, 1) and shape[2:] != (1, 1):
            is_wide = isinstance(width := shape[3], int) and width >= _MIN_TILED_WIDTH
            return op.Mul(x, op.Tile(scale, [1, 1, 1, width]) if is_wide else scale)
    return None

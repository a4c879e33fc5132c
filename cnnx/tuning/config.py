"""The options of the tuner's rewrites, and the order in which the rewrites apply."""

from dataclasses import dataclass, field
from typing import NamedTuple

import onnx_ir as ir

from cnnx.messages import format_count
from cnnx.passes.winograd.rewrite import WinogradPlan
from cnnx.passes.winograd.single_axis import Winograd1D
from cnnx.passes.winograd.tiling import WinogradND
from cnnx.tuning.rewrites.apply_winograd import apply_winograd
from cnnx.tuning.rewrites.move_scale_to_weights import move_scales_to_weights
from cnnx.tuning.rewrites.reshape_dilated_conv import reshape_dilated_convs
from cnnx.tuning.rewrites.split_batch import insert_batch_loop
from cnnx.tuning.rewrites.tile_sequence import tile_sequences


class TilingConfig(NamedTuple):
    tile_count: int
    max_filter_count: int | None = None


class BatchLoopConfig(NamedTuple):
    chunk_size: int
    min_element_count: int


class SequenceConfig(NamedTuple):
    """The rewrites that reshape 1-D sequences, and so change the geometries in a Winograd plan."""

    polyphase_width: int | None = None  # The `width` of `reshape_dilated_convs`.
    tiling: TilingConfig | None = None


@dataclass(frozen=True)
class TuningConfig:
    sequence: SequenceConfig = field(default_factory=SequenceConfig)
    plan: WinogradPlan = field(default_factory=dict)
    scale_threshold: int | None = None  # The threshold of `move_scales_to_weights`.
    batch_loop: BatchLoopConfig | None = None

    def __str__(self) -> str:
        width, tiling = self.sequence
        parts = [f"sequences split into {tiling.tile_count} tiles"] if tiling else []
        parts += [f"polyphase dilated Convs of width {width}"] * bool(width)
        for algorithm_type, name in ((WinogradND, "N-D"), (Winograd1D, "1-D")):
            count = sum(isinstance(algorithm, algorithm_type) for algorithm in self.plan.values())
            parts += [f"{name} Winograd for {format_count(count, 'Conv shape')}"] * bool(count)
        parts += ["channel scales applied to weights"] * bool(self.scale_threshold)
        return ", ".join(parts + ["a loop over the batch"] * bool(self.batch_loop))

    def apply(self, model: ir.Model) -> ir.Model | None:
        """Return the rewritten `model`, or None if an enabled rewrite does not match."""
        (width, tiling), threshold, loop = self.sequence, self.scale_threshold, self.batch_loop
        result = reshape_dilated_convs(model, width) if width else model
        result = tile_sequences(result, *tiling) if result and tiling else result
        result = apply_winograd(result, self.plan) if result and self.plan else result
        result = move_scales_to_weights(result, threshold) if result and threshold else result
        return insert_batch_loop(result, *loop) if result and loop else result

"""The target-dependent parameters of an export."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from cnnx.messages import format_option
from cnnx.metadata_keys import TARGET_KEY
from cnnx.options import Provider, TargetName
from cnnx.passes.guards import guard_kernels
from cnnx.passes.ort_cuda import crop_conv_transpose
from cnnx.passes.pipeline import run_passes
from cnnx.passes.rewriting import MATCH_COUNTS, RewritePass
from cnnx.targets.cuda_kernels import describe_cpu_nodes, list_cpu_nodes

# Without VNNI, x86 kernels add two products in 16 bits, where 2 * 255 * 127 would saturate. The
# limit applies to every target, since any file must be correct on x86.
MAX_UNSATURATED_WEIGHT = 64
# A file of any target may be run on CUDA.
_SHARED_PASS = RewritePass([crop_conv_transpose.RULE])


@dataclass(frozen=True)
class Target:
    name: TargetName
    passes: Sequence[ir.passes.InPlacePass]
    float_passes: Sequence[ir.passes.InPlacePass] = ()  # Run after `passes`, on unquantized models.
    # Replace the ops that the runtime lacks. They run last, after any guards.
    legalization_passes: Sequence[ir.passes.InPlacePass] = ()
    # Decompose float layers into ops on which neither the guards nor quantization could work.
    expansion_passes: Sequence[ir.passes.InPlacePass] = ()
    # Whether int8 layers are rewritten for onnxruntime's integer kernels, or stay plain QDQ.
    has_ort_int8_kernels: bool = True
    # Whether a layer is slower in int8. None if that is measured, or if nothing is known.
    is_slow_in_int8: Callable[[ir.Node], bool] | None = None
    provider: Provider = Provider.CPU  # The provider that verifies and benchmarks the files.

    def optimize(
        self, model: ir.Model, *, is_quantized: bool = False, legalize: bool = True
    ) -> ir.Model:
        """Return an optimized copy of `model`, which shares the weights that no pass changes.

        Disable `legalize` before `guard_kernels`, so that the guards match the original ops.
        """
        float_passes = () if is_quantized else self.float_passes
        passes = [*self.passes, *float_passes, _SHARED_PASS]
        passes += self.legalization_passes if legalize else ()
        result = run_passes(model, passes)
        result.metadata_props[TARGET_KEY] = self.name.value
        return result

    def guard_kernels(self, model: ir.Model) -> None:
        guard_kernels(model)
        for legalization_pass in self.legalization_passes:
            legalization_pass(model)

    def expand_layers(self, model: ir.Model) -> ir.Model:
        """Return a copy of `model` after `expansion_passes`, or `model` if none of them matches."""
        expanded = run_passes(model, self.expansion_passes) if self.expansion_passes else None
        if expanded is None or not expanded.meta[MATCH_COUNTS]:
            return model
        expanded.meta[MATCH_COUNTS].update(model.meta.get(MATCH_COUNTS, {}))
        return expanded

    def list_notes(self, model: ir.Model, provider: Provider) -> list[str]:
        """Describe what a check of the finalized `model` on `provider` does not show."""
        if provider is self.provider:
            return []
        option = format_option("provider", self.provider.value)
        return [
            f"No GPU is usable, so the file was checked on the CPU. Verify it with {option} too.",
            *describe_cpu_nodes(list_cpu_nodes(model)),
        ]

"""Match the values that need no search: the outputs, and those that the file's record lists."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from cnnx.graphs.origins import Axes
from cnnx.graphs.provenance import get_value_layer
from cnnx.graphs.values import get_input, get_producer
from cnnx.source_protocol import LayerActivation
from cnnx.verification.cases import VerificationCase
from cnnx.verification.layerwise.alignment import TensorMatch
from cnnx.verification.layerwise.layout_mapping import LayoutMapping
from cnnx.verification.reference_graph import GraphUnderTest
from cnnx.verification.tolerance.baseline import Baseline
from cnnx.verification.tolerance.error_metrics import has_additive_mask

# For each value of a file, the values of the baseline that it holds, and their layouts.
type Record = Mapping[ir.Value, list[tuple[ir.Value, Axes | None]]]


class KnownMatches:
    """`outputs` matches the file's outputs. `baseline_values` locates activations in `baseline`."""

    def __init__(self, file: GraphUnderTest, baseline: Baseline, case: VerificationCase):
        # A check of a masked tensor would miss the errors of its other elements.
        self.layers = [y for y in case.activations or () if not has_additive_mask(y.array)]
        self.baseline_values = {
            layer: value
            for layer in self.layers
            if (value := baseline.tensors.get(layer.tensor_name)) is not None
            and value.producer() in baseline.graph.schedule.node_indices
        }
        self._tensors = baseline.tensors
        self.outputs: dict[ir.Value, TensorMatch] = {}
        values = {value.name: value for value in file.graph.outputs}
        baseline_outputs = {value.name: value for value in baseline.graph.outputs}
        unmatched = self.layers[::-1]
        for name, y in case.expected_outputs.items():
            value = values[file.output_names[name]]
            origin = baseline_outputs.get(name) if baseline.tensors else None
            if (layer := self._find_output_layer(unmatched, origin, y)) is not None:
                unmatched.remove(layer)
            layer = layer or LayerActivation(get_value_layer(origin or value), name, y)
            mapping = LayoutMapping(y.shape, tuple(range(y.ndim)))
            self.outputs[value] = TensorMatch(layer, mapping, is_guess=False)
            if origin is not None and origin.producer() is not None:
                self.baseline_values[layer] = origin

    def resolve_record(self, record: Record) -> dict[ir.Value, TensorMatch]:
        """Match each activation to the first value that holds it, and include the outputs."""
        order = {layer: index for index, layer in enumerate(self.layers)}
        layers = {self.baseline_values.get(layer): layer for layer in reversed(self.layers)}
        seen, matches = {match.activation for match in self.outputs.values()}, {}
        for value, origins in record.items():
            held = {layers[origin]: axes for origin, axes in origins if origin in layers}
            if held and seen.isdisjoint(held):
                layer = min(held, key=order.__getitem__)
                if value in self.outputs and (not value.uses() or held[layer] is not None):
                    continue
                if mapping := LayoutMapping.from_axes(held[layer], layer.array.shape):
                    matches[value] = TensorMatch(layer, mapping, is_guess=False)
                    seen.update(held)
        return self.outputs | matches

    def _find_output_layer(
        self, layers: list[LayerActivation], output: ir.Value | None, y: np.ndarray
    ) -> LayerActivation | None:
        """Match by value or by graph, because a separate capture run may round differently."""
        aliases = [output] if output else []
        while aliases and (node := get_producer(aliases[-1], "Identity", "Cast")):
            # Translation casts a 16-bit output back to its dtype; that Cast is not in the source.
            if node.op_type == "Cast" and aliases[-1] in self._tensors.values():
                break
            aliases.append(get_input(node, 0))
        if any(len(alias.uses()) > 1 for alias in aliases):
            return None  # Later layers read the activation too, so it needs a match of its own.
        for layer in layers if y.dtype.kind == "f" else ():
            is_alias = self.baseline_values.get(layer) in aliases and layer.array.shape == y.shape
            if is_alias or np.array_equal(layer.array, y, equal_nan=True):
                return layer
        return None

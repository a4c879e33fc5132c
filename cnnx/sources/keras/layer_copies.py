"""Copy Keras layers with shared weights, so that cnnx never patches the caller's layers."""

import copy
from types import MethodType, ModuleType
from typing import Any

# These attributes link a layer to every model that contains it. A forward pass does not read them.
NODE_LISTS = ("_inbound_nodes", "_outbound_nodes", "_inbound_nodes_value", "_outbound_nodes_value")


class LayerCopier:
    """Each copy shares its variables with the original, and calls the copies of its sublayers.

    An unbuilt layer is not copied, because it must create its weights in the caller's model.
    """

    def __init__(self, keras: ModuleType):
        self._layer_class = getattr(keras, "Operation", keras.layers.Layer)
        self.copies: dict[int, Any] = {}  # Keyed by the `id` of the original layer.
        self._pending: list[tuple[Any, Any]] = []

    def copy(self, layers: Any) -> Any:
        """Return a copy of `layers`, which is a layer, or a list or dict that contains layers."""
        result = self._remap_value(layers)
        while self._pending:  # Iterate instead of recursing, because models can nest deeply.
            layer, layer_copy = self._pending.pop()
            for name, value in dict(vars(layer)).items():
                vars(layer_copy)[name] = value if name in NODE_LISTS else self._remap_value(value)
        return result

    def _remap_value(self, value: Any) -> Any:
        if isinstance(value, self._layer_class):
            return self._remap_layer(value) if getattr(value, "built", True) else value
        if isinstance(value, MethodType):
            return MethodType(value.__func__, self._remap_value(value.__self__))
        if isinstance(value, dict):
            items = {self._remap_value(key): self._remap_value(item) for key, item in value.items()}
            is_same = _are_identical([*items, *items.values()], [*value, *value.values()])
            return value if is_same else items
        if isinstance(value, (list, tuple)):
            return self._remap_sequence(value)
        if type(value).__name__ == "Node" and "keras" in type(value).__module__:
            node = copy.copy(value)
            for name in {"layer", "operation"} & vars(node).keys():
                vars(node)[name] = self._remap_value(vars(node)[name])
            return node
        return value

    def _remap_layer(self, layer: Any) -> Any:
        if id(layer) not in self.copies:
            # Bypass Keras's `__copy__`, which saves and reloads the layer with new variables.
            self.copies[id(layer)] = object.__new__(type(layer))
            self._pending.append((layer, self.copies[id(layer)]))
        return self.copies[id(layer)]

    def _remap_sequence(self, sequence: list[Any] | tuple[Any, ...]) -> Any:
        items = list(map(self._remap_value, sequence))
        # Always copy a built-in list, because a call appends to some, such as the list of losses.
        if type(sequence) is not list and _are_identical(items, list(sequence)):
            return sequence
        return items if isinstance(sequence, list) else getattr(sequence, "_make", tuple)(items)


def _are_identical(first: list[Any], second: list[Any]) -> bool:
    return all(a is b for a, b in zip(first, second, strict=True))

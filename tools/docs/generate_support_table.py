"""Rewrite the table in docs/supported.md, from the cases and from the handlers."""

from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import keras
from tensorflow.python.framework import op_def_registry

from cnnx import reference
from cnnx.sources.native_nodes import NATIVE_NODE_OP
from cnnx.translate.registry import HANDLERS
from cnnx.translate.tf2onnx_fallback import is_string_op, load_tf2onnx_handlers
from tools.cases import keras_layers, keras_ops, more_layers, regressions

PAGE_PATH = Path(__file__).resolve().parents[2] / "docs" / "supported.md"
HEADER = "| Group | Supported | Unsupported |\n|---|---|---|\n"
BASE_CLASSES = {"InputSpec", "Layer", "Wrapper"}
OTHER_FRAMEWORKS = {"FlaxLayer", "JaxLayer", "TorchModuleWrapper"}


def get_public_layers() -> set[type]:
    classes = {
        layer_class for layer_class in vars(keras.layers).values() if isinstance(layer_class, type)
    }
    return {
        layer_class
        for layer_class in classes
        if layer_class.__name__ not in BASE_CLASSES | OTHER_FRAMEWORKS
    }


def find_covered_layers() -> tuple[set[type], set[type]]:
    """Return the layer classes that some case exports, and those only in rejected cases."""
    exported, rejected = set(), set()
    for table in (keras_layers.CASES, more_layers.CASES, regressions.CASES):
        for name, build in table.items():
            model = build()[0]
            if isinstance(model, keras.Model):
                classes = rejected if name in table.expected_errors else exported
                classes.update(map(type, model._flatten_layers()))
    return exported & get_public_layers(), (rejected - exported) & get_public_layers()


def collect_rows() -> dict[str, tuple[Iterable[str], Iterable[str]]]:
    table = defaultdict(lambda: ([], []))
    for column, classes in enumerate(find_covered_layers()):
        for layer_class in classes:
            family = layer_class.__module__.split(".")[-2].replace("_", " ")
            table[f"Keras layers: {family}"][column].append(layer_class.__name__)
    return dict(sorted(table.items())) | {
        "`keras.ops`": (
            list(keras_ops.CASES.supported_cases),
            list(keras_ops.CASES.expected_errors),
        ),
        "TensorFlow ops, by cnnx's handlers": (HANDLERS.keys() - {NATIVE_NODE_OP}, []),
        "TensorFlow ops, by tf2onnx's handlers": (list_tf2onnx_ops(), []),
        "ONNX ops in the reference executor": (reference.supported_ops(), []),
    }


def list_tf2onnx_ops() -> list[str]:
    return list(filter(_is_numeric, load_tf2onnx_handlers().keys() - HANDLERS.keys()))


def _is_numeric(op_type: str) -> bool:
    """Return False for tf2onnx's pseudo-ops, and for random and string ops."""
    definition = op_def_registry.get(op_type)
    if definition is None or definition.is_stateful or not definition.output_arg:
        return False
    return not is_string_op(definition)


def render_page() -> str:
    """Return the page's text, followed by the current table."""
    lines = [
        f"| {group} | {', '.join(sorted(supported))} | {', '.join(sorted(unsupported))} |\n"
        for group, (supported, unsupported) in collect_rows().items()
    ]
    return PAGE_PATH.read_text("utf-8").split(HEADER)[0] + HEADER + "".join(lines)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), "utf-8")

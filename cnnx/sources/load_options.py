"""Parse the options that select a source's subgraph, input shapes, weights and trust level."""

import difflib
import json
import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np

from cnnx.data import Samples
from cnnx.errors import CnnxError
from cnnx.file_io import PathLike
from cnnx.messages import format_list, format_option
from cnnx.metadata_keys import SELECTION_KEY
from cnnx.sources.command_suggestion import format_export_command

type Names = str | Sequence[str]
type Shape = tuple[int | str | None, ...]  # A dynamic axis is its name, or None.
type InputOptions = Mapping[str, Any] | Names  # Values by input name, or "NAME=VALUE" strings.
type CustomObjects = PathLike | Mapping[str, Any]

UNNAMED_INPUT = ""  # The key of a shape that has no "NAME=" prefix.
_UNNAMED_AXES = ("", "?", "-1", "none")
_DEFAULT_SIGNATURE = "serving_default"
_MAX_DIMENSION = 2**31 - 1


@dataclass(frozen=True)
class SignatureOptions:
    """The options that select the exported function. The ONNX metadata records them."""

    inputs: tuple[str, ...] = ()
    outputs: tuple[str, ...] = ()
    shapes: Mapping[str, Shape] = field(default_factory=dict)
    values: Mapping[str, Any] = field(default_factory=dict)
    signature: str | None = None
    nchw: bool = False
    call_only: bool = False

    @classmethod
    def parse(
        cls,
        inputs: Names | None = None,
        outputs: Names | None = None,
        shapes: InputOptions | None = None,
        values: InputOptions | None = None,
        signature: str | None = None,
        nchw: bool = False,
        call_only: bool = False,
    ) -> SignatureOptions:
        return cls(
            _parse_names(inputs),
            _parse_names(outputs),
            {name: _parse_shape(text) for name, text in _parse_pairs(shapes)},
            {name: _parse_value(name, text) for name, text in _parse_pairs(values)},
            None if signature is None else str(signature),
            bool(nchw),
            bool(call_only),
        )

    def to_metadata(self) -> dict[str, str]:
        return {SELECTION_KEY: json.dumps(self._to_dict())} if self._to_dict() else {}

    def merge_metadata(self, metadata: Mapping[str, str]) -> SignatureOptions:
        """Return the options recorded in `metadata`, overridden by those set in `self`."""
        try:
            recorded = SignatureOptions.parse(**json.loads(metadata.get(SELECTION_KEY, "{}")))
        except (ValueError, TypeError, RecursionError, CnnxError) as error:
            message = f"The metadata entry {SELECTION_KEY} is corrupt. Export the file again."
            raise CnnxError(message) from error
        return replace(recorded, **self._to_dict())

    def to_keywords(self) -> dict[str, Any]:
        """Return the keyword arguments of `cnnx.export` that select this signature."""
        renamed = {"shapes": "shape", "values": "set"}
        return {renamed.get(key, key): value for key, value in self._to_dict().items()}

    def _to_dict(self) -> dict[str, Any]:
        return {key: item for key, item in asdict(self).items() if item}


@dataclass(frozen=True)
class LoadOptions:
    overrides: SignatureOptions = field(default_factory=SignatureOptions)
    samples: Samples | None = None  # Supplies the input shapes if the model declares none.
    weights: Path | None = None
    custom_objects: Path | Mapping[str, Any] | None = None
    trust: bool = False
    path: str | None = None  # The source path, verbatim.
    description: str | None = None  # The source's description in the file that is being verified.

    @classmethod
    def from_arguments(
        cls,
        source: object,
        overrides: SignatureOptions,
        weights: PathLike | None = None,
        custom_objects: CustomObjects | None = None,
        trust: bool = False,
    ) -> LoadOptions:
        path = os.fspath(source) if isinstance(source, (str, os.PathLike)) else None
        if isinstance(custom_objects, (str, os.PathLike)):
            custom_objects = Path(custom_objects)
        weights = None if weights is None else Path(weights)
        return cls(overrides, None, weights, custom_objects, trust, path)

    def replace_overrides(self, **changes: Any) -> LoadOptions:
        return replace(self, overrides=replace(self.overrides, **changes))

    def format_command(self, **changes: Any) -> str:
        """Return the command or call that exports the source with `changes` to `overrides`."""
        files = {"weights": self.weights, "custom_objects": self.custom_objects}
        keywords = self.replace_overrides(**changes).overrides.to_keywords()
        keywords |= {key: str(path) for key, path in files.items() if isinstance(path, Path)}
        return format_export_command(self.path, keywords | ({"trust": True} if self.trust else {}))


def make_unknown_name_error(name: str, valid_names: Iterable[str], kind: str) -> CnnxError:
    names = list(valid_names)
    # A layer name is often the last component of a long path, so substrings match too.
    partial_matches = sorted((other for other in names if name.lower() in other.lower()), key=len)
    nearest = list(dict.fromkeys(difflib.get_close_matches(name, names) + partial_matches))[:3]
    hint = f"Did you mean {' or '.join(map(repr, nearest))}?"
    listing = f"Valid names: {format_list(names, 8) or 'none'}."
    return CnnxError(f"The model has no {kind} {name!r}. {hint if nearest else listing}")


def select_signature(labels: dict[str, str], options: LoadOptions) -> tuple[str | None, list[str]]:
    """Return the selected key of `labels`, if any, and a note if it was selected by default."""
    keys, requested = sorted(labels), options.overrides.signature
    if requested is not None and requested not in keys:
        raise make_unknown_name_error(requested, keys, "signature")
    if requested is not None or len(keys) <= 1:
        return requested or next(iter(keys), None), []
    if _DEFAULT_SIGNATURE in keys:
        note = f"Selected the signature {_DEFAULT_SIGNATURE} from {', '.join(keys)}."
        return _DEFAULT_SIGNATURE, [f"{note} Select another with {format_option('signature')}."]
    lines = [f"  {key}: {labels[key]}" for key in keys]
    choice = f"Select one:\n  {options.format_command(signature=keys[0])}"
    raise CnnxError("\n".join(["The model has several signatures:", *lines, choice]))


def resolve_input_names[T](values: Mapping[str, T], inputs: Sequence[str]) -> dict[str, T]:
    """Return `values` with `UNNAMED_INPUT` resolved; raise for a key that is not in `inputs`."""
    for name in values:
        if name == UNNAMED_INPUT and len(inputs) != 1:
            raise CnnxError(f"Specify the input as NAME=...; the inputs are {', '.join(inputs)}.")
        if name != UNNAMED_INPUT and name not in inputs:
            raise make_unknown_name_error(name, inputs, "input")
    return {name or inputs[0]: value for name, value in values.items()}


def _parse_names(names: Names | None) -> tuple[str, ...]:
    parts = re.split(r",(?![^\[]*\])", names) if isinstance(names, str) else names or ()
    return tuple(dict.fromkeys(filter(None, map(_parse_tensor_name, parts))))


def _parse_tensor_name(name: object) -> str:
    text = str(name).strip()
    if match := re.fullmatch(r"(.+)\[([-\d, ]*)\]", text):
        option = format_option("shape", f"{match[1]}={match[2]}")
        raise CnnxError(f"Pass the shape separately from the tensor name: {option}")
    return text.removesuffix(":0")


def _parse_pairs(option: InputOptions | None) -> list[tuple[str, Any]]:
    if isinstance(option, Mapping):
        return [(_parse_tensor_name(name), value) for name, value in option.items()]
    texts = [option] if isinstance(option, str) else option or ()
    if not all(isinstance(text, str) for text in texts):  # The only input's shape, as integers.
        return [(UNNAMED_INPUT, texts)]
    partitions = (text.rpartition("=") for text in texts)
    return [(_parse_tensor_name(name), value) for name, _, value in partitions]


def _parse_shape(shape: Any) -> Shape:
    if isinstance(shape, str):
        shape = text.split(",") if (text := shape.strip(" []()")) else []
    return tuple(_parse_dimension(str(dimension).strip()) for dimension in shape)


def _parse_dimension(text: str) -> int | str | None:
    if text.lower() in _UNNAMED_AXES:
        return None
    if text.isidentifier():
        return text
    if re.fullmatch(r"[0-9]{1,10}", text) and 0 < int(text) <= _MAX_DIMENSION:
        return int(text)
    raise CnnxError(
        f"{text!r} is not a valid dimension. Use {format_option('shape', 'NAME=N,224,224,3')}, "
        "with a positive integer for each static axis and a name or ? for each dynamic axis."
    )


def _parse_value(name: str, value: Any) -> Any:
    """Return `value` as Python numbers and lists, which JSON can serialize."""
    try:
        if isinstance(value, str):
            text = re.sub(r"(?<!\d)\.(?=\d)", "0.", value.lower())
            value = json.loads(f"[{text}]" if "," in text and "[" not in text else text)
        array = np.asarray(value)
    except ValueError, RecursionError:
        array = np.asarray("")
    if not name or array.dtype.kind not in "biuf":
        raise CnnxError(
            f"Cannot set {name or 'an unnamed input'} to {value!r}. Use "
            f"{format_option('set', 'NAME=VALUE')}, with a number, true, false or a list (0.6,0.7)."
        )
    return array.tolist()

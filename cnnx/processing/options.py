"""Validate the preprocessing and post-processing options, and resolve them for a network."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from cnnx.data.class_names import load_class_names
from cnnx.data.pixel_scale import PixelScale
from cnnx.data.processing_record import Interpolation, ProcessingRecord, ResizeMode
from cnnx.errors import CnnxError
from cnnx.file_io import PathLike
from cnnx.graphs import OPSET
from cnnx.messages import format_list, format_option
from cnnx.options import check_range, parse_choice
from cnnx.processing.postprocessing import list_output_names, plan_postprocessing
from cnnx.processing.preprocessing import plan_image_input

type Classes = PathLike | Sequence[str]
type Renames = Mapping[str, str] | Sequence[str] | str


@dataclass(frozen=True)
class ProcessingOptions:
    image_input: bool = False
    resize: ResizeMode | None = None
    interpolation: Interpolation | None = None
    softmax: bool = False
    top: int | None = None
    classes: tuple[str, ...] | None = None
    rename: Mapping[str, str] = field(default_factory=dict)

    @classmethod
    def parse(
        cls,
        image_input: bool,
        resize: str | None,
        interpolation: str | None,
        softmax: bool,
        top: int | None,
        classes: Classes | None,
        rename: Renames | None,
    ) -> ProcessingOptions:
        for keyword, value in (("resize", resize), ("interpolation", interpolation)):
            if value is not None and not image_input:
                required = format_option("image_input", True)
                raise CnnxError(f"{format_option(keyword)} requires {required}.")
        if top is not None and (isinstance(top, bool) or not hasattr(top, "__index__")):
            raise CnnxError(f"{format_option('top')} must be an integer, not {top!r}.")
        check_range("top", top, 1)
        return cls(
            bool(image_input),
            None if resize is None else parse_choice(ResizeMode, "resize", resize),
            None
            if interpolation is None
            else parse_choice(Interpolation, "interpolation", interpolation),
            bool(softmax),
            None if top is None else int(top),
            None if classes is None else _parse_classes(classes),
            _parse_renames(rename),
        )

    def create_record(
        self, network: ir.Model, pixel_scale: str | None, existing: ProcessingRecord, opset: int
    ) -> ProcessingRecord:
        """Return the record of a file that has these steps, and the other steps of `existing`."""
        record, image = ProcessingRecord(), existing.image
        if self.image_input or image:
            resize = self.resize or (image and image.resize) or None
            interpolation = self.interpolation or (image and image.interpolation) or None
            image = plan_image_input(network, pixel_scale, resize, interpolation)
            if self.resize not in (None, ResizeMode.STRETCH) and not (image.height and image.width):
                raise CnnxError(
                    f"{format_option('resize', str(self.resize))} requires a static height and "
                    f"width, but input {image.name!r} has a dynamic one. Omit that option, or "
                    f"export with {format_option('shape', 'NAME=N,224,224,3')}."
                )
            is_antialiased = image.is_resized and image.interpolation is Interpolation.ANTIALIASED
            if is_antialiased and opset < OPSET:
                raise CnnxError(
                    f"Antialiasing requires opset {OPSET}, not {opset}. Use a later opset, "
                    f"or pass {format_option('interpolation', 'bilinear')}."
                )
        softmax, top = self.softmax or existing.softmax, self.top or existing.top
        if softmax or top or self.classes or existing.classes:
            record = plan_postprocessing(network, softmax, top, self.classes or existing.classes)
        record = replace(record, rename=self._resolve_renames(network, record, existing))
        return replace(
            record, image=image and replace(image, name=record.get_file_name(image.name))
        )

    def _resolve_renames(
        self, network: ir.Model, record: ProcessingRecord, existing: ProcessingRecord
    ) -> dict[str, str]:
        names = [str(value.name) for value in network.graph.inputs if not value.is_initializer()]
        names += list_output_names(network, record)
        current = [existing.get_file_name(name) for name in names]
        if unknown := [name for name in self.rename if name not in current]:
            raise CnnxError(
                f"Cannot rename {unknown[0]!r}: the file's inputs and outputs are "
                f"{format_list(current, 20)}. Pass one of them to {format_option('rename')}."
            )
        final = [self.rename.get(name, name) for name in current]
        if duplicates := [name for name in final if final.count(name) > 1]:
            raise CnnxError(
                f"Two of the file's inputs and outputs would be named {duplicates[0]!r}. "
                f"Give each a unique name, in the model or with {format_option('rename')}."
            )
        return {old: new for old, new in zip(names, final, strict=True) if old != new}


def check_pixel_scale(record: ProcessingRecord, scale: str | None) -> None:
    """Reject a `scale` that differs from the one that the file applies."""
    applied = record.image and record.image.pixel_scale
    if applied and scale and PixelScale.parse(scale) != PixelScale.parse(applied):
        option = format_option("pixel_scale")
        raise CnnxError(f"The file scales pixels as {applied} itself, not {scale}. Omit {option}.")


def _parse_classes(classes: Classes) -> tuple[str, ...]:
    if not (names := load_class_names(classes)):
        raise CnnxError(f"{format_option('classes')} has no names. Provide one name per class.")
    return names


def _parse_renames(rename: Renames | None) -> dict[str, str]:
    if isinstance(rename, Mapping):
        pairs = list(rename.items())
    else:
        texts = [rename] if isinstance(rename, str) else rename or ()
        pairs = [str(text).rpartition("=")[::2] for text in texts]
    for old, new in pairs:
        if not (isinstance(old, str) and isinstance(new, str) and old and new.strip()):
            example = format_option("rename", "OLD=NEW")
            raise CnnxError(f"Cannot rename {old!r} to {new!r}. Pass two names: {example}.")
        if sum(name == old for name, _ in pairs) > 1:
            raise CnnxError(f"{format_option('rename')} names {old!r} twice. Pass it once.")
    return dict(pairs)

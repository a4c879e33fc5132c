"""`cnnx.evaluate`: measure the accuracy of ONNX files and sources on the same samples."""

import itertools
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from cnnx import sources
from cnnx.api.backend_process import require_tensorflow_backend
from cnnx.api.output_paths import OutputFormat, check_output_paths
from cnnx.data import Data, Samples
from cnnx.data.batch_iterables import is_batch_iterable
from cnnx.data.class_names import load_class_names
from cnnx.data.labels import find_class_directory, load_labels
from cnnx.data.processing_record import Interpolation, ResizeMode
from cnnx.data.text_data import NonNumericData
from cnnx.errors import CnnxError
from cnnx.evaluation.evaluated_model import EvaluatedModel
from cnnx.evaluation.evaluator import Evaluator
from cnnx.evaluation.results import Evaluation
from cnnx.file_io import PathLike, open_atomic_file
from cnnx.garbage_collection import freeze_existing_objects
from cnnx.messages import format_list, format_option
from cnnx.onnx_io.loading import load_model
from cnnx.options import Task, check_range, parse_choice
from cnnx.progress import Progress, ProgressEvent, ignore_progress
from cnnx.runtime import Session, check_provider
from cnnx.runtime.source_runner import SourceRunner
from cnnx.sources import load_options
from cnnx.sources.formats import AlreadyOnnxError
from cnnx.sources.load_options import LoadOptions, SignatureOptions


@require_tensorflow_backend("models")
@freeze_existing_objects()
def evaluate(
    models: object,
    data: Data,
    labels: Data | None = None,
    *,
    classes: PathLike | Sequence[str] | None = None,
    min_accuracy: float | None = None,
    task: str = "auto",
    output_name: str | None = None,
    pixel_scale: str | None = None,
    resize: str | None = None,
    interpolation: str | None = None,
    provider: str = "cpu",
    threads: int | None = None,
    signature: str | None = None,
    weights: PathLike | None = None,
    custom_objects: load_options.CustomObjects | None = None,
    trust: bool = False,
    report: PathLike | None = None,
    progress: Progress = ignore_progress,
) -> Evaluation:
    """Run one model or a list of them on `data`, and return their accuracy and agreement.

    A model is an ONNX file, or a source as for `export`; `signature`, `weights`, `custom_objects`
    and `trust` apply to the sources. Without `labels`, they come from `data`: its class
    subdirectories, its CSV file's label column, or the y of its batches (x, y). `classes` is a list
    or file of class names, in the model's order. `task` is "classification", "segmentation" or
    "regression", and `output_name` the output to evaluate; by default the labels select both. A
    model below `min_accuracy`, in percent, makes `passed` false; only invalid input raises.
    `pixel_scale`, `resize` and `interpolation` are as for `Stream`, and apply to the models that do
    not preprocess images themselves. `report` is the output path of an HTML report.
    """
    check_range("min_accuracy", min_accuracy, 0, 100)
    task, provider = parse_choice(Task, "task", task), check_provider(provider)
    if not (models := list(models) if isinstance(models, (list, tuple)) else [models]):
        raise CnnxError("The list of models is empty. Pass at least one.")
    overrides = SignatureOptions.parse(None, None, None, None, signature, False, False)
    options = [
        LoadOptions.from_arguments(model, overrides, weights, custom_objects, trust)
        for model in models
    ]
    source_files = list(map(_list_source_files, models, options, strict=True))
    outputs = [(report, OutputFormat.HTML)] if report else []
    check_output_paths(outputs, models, source_files, data, labels, classes, custom_objects)
    class_names = load_class_names(classes)

    progress(ProgressEvent("Loading"))
    is_streamed = labels is None and is_batch_iterable(data)
    parts = Samples.iterate_parts(data) if is_streamed else iter([Samples.from_data(data)])
    first = next(parts)
    if labels is None and first.image_paths:
        labels = find_class_directory(data, first.image_paths)
    loaded = {
        index: _load_file(str(options[index].path), provider, threads)
        for index, files in enumerate(source_files)
        if files is None
    }
    class_names = _select_class_names(loaded.values(), class_names)
    # Invalid labels are reported before TensorFlow is imported.
    labeled_parts = (
        load_labels(part, labels, class_names, output_name)
        for part in itertools.chain([first], parts)
    )
    first, first_labels = next(labeled_parts)
    if first_labels is None and (len(models) == 1 or min_accuracy is not None):
        # A table whose images do not exist has not been read as a table.
        causes = [f"\n{a.error}" for a in first.arrays if isinstance(a, NonNumericData)]
        raise CnnxError(
            f"The data has no labels. Pass {format_option('labels')}, a directory of class "
            "subdirectories, a CSV file of file names and labels, or batches (x, y)."
            + "".join(causes)
        )
    configure = _select_image_options(loaded.values(), pixel_scale, resize, interpolation)
    if first_labels and first_labels.mask_paths and configure(first).resize != ResizeMode.STRETCH:
        raise CnnxError(
            f"The images are resized by {configure(first).resize}, so the outputs are not aligned "
            "with the masks. Pass the images and the masks as arrays of the network's size."
        )
    scale_origin = next((model for model in loaded.values() if model.pixel_scale), None)
    for index in sorted(set(range(len(models))) - loaded.keys()):
        loaded[index] = _load_source(models[index], first, options[index], threads)
        loaded[index].scale_origin = scale_origin
    ordered = [loaded[index] for index in range(len(models))]

    evaluator = Evaluator(
        ordered, class_names, task, output_name, bool(report), min_accuracy is not None
    )
    for samples, part_labels in itertools.chain([(first, first_labels)], labeled_parts):
        evaluator.add_samples(configure(samples), part_labels, progress, not is_streamed)
    evaluation = replace(evaluator.create_evaluation(), min_accuracy=min_accuracy)
    for reason in evaluation.skipped:
        warnings.warn(reason, stacklevel=4)  # Above the two decorators.
    if report:
        from cnnx.evaluation.html_report import render_html_report

        with open_atomic_file(Path(report)) as file:
            file.write(render_html_report(evaluation).encode(errors="backslashreplace"))
    return evaluation


def _list_source_files(model: object, options: LoadOptions) -> Sequence[Path] | None:
    """Return None for an ONNX file."""
    try:
        detected = sources.detect_model(model, options)
    except AlreadyOnnxError:
        return None
    return list(detected.list_files()) if detected else []


def _load_file(path: str, provider: str, threads: int | None) -> EvaluatedModel:
    create_session = partial(Session, path, provider)
    return EvaluatedModel(path, load_model(path), create_session, provider, threads)


def _load_source(
    source: object, samples: Samples, options: LoadOptions, threads: int | None
) -> EvaluatedModel:
    loaded = sources.load_source(source, samples, options)
    from cnnx.translate import translate_source  # It imports TensorFlow.

    try:  # The graph tells the pixel scale, and whether an output is a sigmoid or a softmax.
        graph = translate_source(loaded).model
    except CnnxError:
        graph = None
    name = options.path or str(getattr(source, "name", None) or loaded.description)
    return EvaluatedModel(name, graph, lambda _: SourceRunner(loaded), None, threads)


def _select_image_options(
    files: Iterable[EvaluatedModel],
    pixel_scale: str | None,
    resize: str | None,
    interpolation: str | None,
) -> Callable[[Samples], Samples]:
    """By default, resize like the first file that does so itself, so that its source matches it."""
    image = next((model.record.image for model in files if model.record.image), None)
    resize = resize or (image.resize if image else ResizeMode.STRETCH)
    interpolation = interpolation or (image.interpolation if image else Interpolation.ANTIALIASED)
    mode = parse_choice(ResizeMode, "resize", resize)
    method = parse_choice(Interpolation, "interpolation", interpolation)

    def configure_samples(samples: Samples) -> Samples:
        if pixel_scale is not None:
            samples = samples.replace_pixel_scale(pixel_scale, scale_floats=True)
        return replace(samples, resize=mode, interpolation=method)

    return configure_samples


def _select_class_names(
    files: Iterable[EvaluatedModel], class_names: tuple[str, ...]
) -> tuple[str, ...]:
    """Return `class_names`, which replace the files' own, or else the first recorded names."""
    named = [model for model in files if model.class_names]
    for model in named:
        if class_names:
            model.class_names = ()
        elif sorted(model.class_names) != sorted(named[0].class_names):
            differing = sorted({*model.class_names} ^ {*named[0].class_names})
            raise CnnxError(
                f"{named[0].name} and {model.name} record different class names: "
                f"{format_list(differing)}. Pass common names with {format_option('classes')}."
            )
    return class_names or (named[0].class_names if named else ())

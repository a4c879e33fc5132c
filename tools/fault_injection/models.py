"""The models on which the verifier is measured, each with its correct files."""

import csv
import shlex
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

import keras
import numpy as np
import onnx
import onnx_ir as ir
import tensorflow as tf
import tf2onnx
from keras import layers

import cnnx
from cnnx import sources
from cnnx.api.verify import verify_against_source
from cnnx.data import Samples
from cnnx.errors import CnnxError
from cnnx.graphs.input_ranges import infer_input_range
from cnnx.graphs.origins import mark_origins
from cnnx.onnx_io.loading import load_model
from cnnx.onnx_io.serialization import serialize_model
from cnnx.passes.finalize_names import finalize_model
from cnnx.source_protocol import TENSOR_MAP_KEY, QuantizedSource
from cnnx.sources.load_options import LoadOptions, SignatureOptions
from cnnx.targets import X86
from cnnx.translate import translate_source
from cnnx.verification.request import CandidateModel, Mode, Request
from tools.benchmark.keras_export import get_keras_export
from tools.fault_injection.boundary_networks import BOUNDARY_NETWORKS
from tools.model_zoo import networks as zoo
from tools.model_zoo.development_networks import build_forecaster


def build_pooling_network() -> keras.Model:
    """Build a network with padded average pools and LeakyReLU, which the zoo lacks."""
    x = image = keras.Input((24, 24, 3))
    for width in (8, 16, 24):
        x = layers.BatchNormalization()(layers.Conv2D(width, 3, padding="same")(x))
        x = layers.AveragePooling2D(3, strides=2, padding="same")(layers.LeakyReLU(0.1)(x))
    return keras.Model(image, layers.Dense(10, activation="softmax")(layers.Flatten()(x)))


NETWORKS = zoo.ZOO | {"pooling": build_pooling_network, "forecaster": build_forecaster}
NETWORKS |= BOUNDARY_NETWORKS


@dataclass
class FaultInjectionTarget:
    """A source that is loaded and translated once, for all files that are verified against it."""

    name: str
    source_factory: Callable[[], object]
    selection: dict[str, str] = field(default_factory=dict)
    data: object = None

    @cached_property
    def source(self):
        return self.source_factory()

    @cached_property
    def samples(self) -> Samples | None:
        return None if self.data is None else Samples.from_data(self.data)

    @cached_property
    def loaded_source(self):
        flags = [self.selection.get(flag) for flag in ("inputs", "outputs", "shape", "set")]
        options = LoadOptions.from_arguments(self.source, SignatureOptions.parse(*flags))
        return sources.load_source(self.source, self.samples, options)

    @cached_property
    def unoptimized(self) -> ir.Model:
        model = translate_source(self.loaded_source).model
        mark_origins(model, model.graph.meta[TENSOR_MAP_KEY].values())
        return model

    def verify(self, model: ir.Model, content: bytes, seed: int = 0) -> cnnx.Report:
        """Run `cnnx.verify` on the loaded source."""
        candidate = CandidateModel(model, content)
        source = self.loaded_source
        request = Request(Mode.COMPARE_SOURCE, source, self.unoptimized, self.samples, seed)
        return verify_against_source(candidate, request, source, [])

    def export_with_cnnx(self) -> bytes:
        """Return the bytes of `cnnx.export`, without its verification."""
        model = X86.optimize(
            self.unoptimized, is_quantized=isinstance(self.loaded_source, QuantizedSource)
        )
        finalize_model(model, [spec.name for spec in self.loaded_source.outputs], {})
        return serialize_model(model)

    def export_baseline(self) -> bytes | None:
        """Return Keras's or tf2onnx's export, or None if it fails or does not load."""
        try:
            content = (
                self._load_keras_export() if self.name in zoo.ZOO else self._export_with_tf2onnx()
            )
            cnnx.Session(content)
        except CnnxError, ValueError, KeyError, tf.errors.OpError:
            return None
        return content

    def _load_keras_export(self) -> bytes:
        """Return Keras's export, with a Normalization's statistics as initializers, not inputs."""
        path, feeds = get_keras_export(self.name)
        proto = onnx.load(path)
        for extra in proto.graph.input[1:]:
            proto.graph.initializer.append(
                onnx.numpy_helper.from_array(feeds[extra.name], extra.name)
            )
        del proto.graph.input[1:]
        return proto.SerializeToString()

    def _export_with_tf2onnx(self) -> bytes:
        loaded = self.loaded_source
        pairs = zip(loaded.inputs, loaded.function.inputs, strict=False)
        specs = [tf.TensorSpec(tensor.shape, tensor.dtype, spec.name) for spec, tensor in pairs]
        call = loaded.original if loaded.keras_model else loaded.function
        proto, _ = tf2onnx.convert.from_function(tf.function(lambda *x: call(*x)), specs)
        return proto.SerializeToString()

    def iterate_exports(self) -> Iterator[tuple[str, ir.Model, bytes]]:
        for exporter, write in (("cnnx", self.export_with_cnnx), ("Keras", self.export_baseline)):
            if (content := write()) is not None:
                yield exporter, load_model(onnx.load_from_string(content)), content


def _build_network(name: str) -> keras.Model:
    keras.backend.clear_session()  # The layer names must equal those of the cached export.
    if name in BOUNDARY_NETWORKS:
        keras.utils.set_random_seed(0)
        return BOUNDARY_NETWORKS[name]()
    return zoo.build_network(name, NETWORKS)[0]


def create_zoo_targets() -> list[FaultInjectionTarget]:
    return [FaultInjectionTarget(name, partial(_build_network, name)) for name in NETWORKS]


def read_saved_targets(directory: Path, float_only: bool = False) -> list[FaultInjectionTarget]:
    """Return the models that `cases.tsv` in `directory` lists, with their files and flags."""
    targets = []
    for row in csv.DictReader((directory / "cases.tsv").read_text().splitlines(), delimiter="\t"):
        arguments = shlex.split(row["flags"])
        flags = {
            k.removeprefix("--"): v for k, v in zip(arguments[::2], arguments[1::2], strict=True)
        }
        data = directory / flags.pop("data") if "data" in flags else None
        if not float_only or row["tolerance"] != "top1":
            targets.append(
                FaultInjectionTarget(
                    row["name"], partial(Path, directory, row["file"]), flags, data
                )
            )
    return targets


def generate_held_out_feeds(
    target: FaultInjectionTarget, batch: int
) -> list[dict[str, np.ndarray]]:
    """Return `batch` feeds of one sample each, by the source's input names."""
    specs, rng = target.loaded_source.inputs, np.random.default_rng(2024)
    if target.samples is not None:
        return list(target.samples.match_inputs(specs).iterate_feeds(iter([1] * batch)))

    def draw_array(index, spec, sample_index):
        # A sequence may be long, and its length differs from the other inputs'.
        size = 32 + (index + 64 * sample_index) * (len(spec.shape) <= 3)
        shape = [n if isinstance(n, int) else size if i else 1 for i, n in enumerate(spec.shape)]
        value_range = infer_input_range(target.unoptimized.graph.inputs[index])
        return value_range.sample_array(rng, tuple(shape), spec.dtype)

    return [{s.name: draw_array(i, s, k) for i, s in enumerate(specs)} for k in range(batch)]

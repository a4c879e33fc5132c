"""Quantize only the network of a file, and add the file's processing steps to the result."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import onnx_ir as ir

from cnnx.data.pixel_scale import PixelScale
from cnnx.data.processing_record import ProcessingRecord
from cnnx.metadata_keys import QUANTIZATION_KEY
from cnnx.onnx_io.serialization import serialize_model
from cnnx.processing.assembly import add_processing
from cnnx.processing.scale_folding import insert_inverse_scale
from cnnx.processing.verification import verify_with_processing
from cnnx.runtime import Session
from cnnx.tensor_spec import Arrays
from cnnx.verification.quantized.accuracy_metadata import (
    AccuracyMetadata,
    measure_random_input_errors,
)
from cnnx.verification.report.results import Report
from cnnx.verification.request import CandidateModel


def restore_processing(
    quantized: ir.Model, network: ir.Model, record: ProcessingRecord
) -> ir.Model:
    """Add the steps of `record` to `quantized`, which was made from `network`."""
    image = record.image
    metadata = AccuracyMetadata.from_model(quantized)
    if image and image.is_scale_folded and metadata and metadata.errors:
        # `cnnx.verify` feeds the source's values, so the random inputs must be in their range.
        name, specs = record.get_network_name(image.name), dict(metadata.random_inputs)
        bounds = PixelScale.parse(image.pixel_scale).apply(np.repeat([[0], [255]], 3, axis=1), -1)
        specs[name] = specs[name]._replace(low=float(bounds.min()), high=float(bounds.max()))
        baseline, session = (_load_with_inverse_scale(m, record) for m in (network, quantized))
        errors = measure_random_input_errors(specs, baseline.run, session)
        errors = {name: error for name, error in errors.items() if np.isfinite(error)}
        metadata = replace(metadata, random_inputs=specs, errors=errors)
        quantized.metadata_props[QUANTIZATION_KEY] = metadata.to_json()
    return add_processing(quantized, record)


def _load_with_inverse_scale(network: ir.Model, record: ProcessingRecord) -> Session:
    insert_inverse_scale(network := network.clone(), record)
    return Session(serialize_model(network))


def verify_quantized_file(
    verify_network: Callable[[CandidateModel], Report], feeds: Arrays, candidate: CandidateModel
) -> Report:
    """`verify_network` tests the network as the file has it, on `feeds`."""

    def verify_on_feeds(network: CandidateModel) -> Report:
        network.tested_feeds.append(feeds)
        return verify_network(network)

    return verify_with_processing(candidate, verify_on_feeds, inverts_scale=False)

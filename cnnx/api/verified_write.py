"""Write a model only if its serialized bytes pass verification."""

from collections.abc import Callable
from pathlib import Path

import onnx_ir as ir

from cnnx.onnx_io.staged_model import StagedModel
from cnnx.passes.rewriting import MATCH_COUNTS
from cnnx.progress import Progress, ProgressEvent
from cnnx.verification.report.results import Report, VerificationError
from cnnx.verification.request import CandidateModel


def write_verified_model(
    model: ir.Model, path: Path, verify: Callable[[CandidateModel], Report], progress: Progress
) -> Report:
    """Write to `path` exactly the bytes that passed `verify`, or raise `VerificationError`."""
    with StagedModel(model, path) as staged:
        progress(ProgressEvent("Verifying"))
        report = verify(CandidateModel(model, staged.file))
        report.rewrites = dict(model.meta.get(MATCH_COUNTS, {}))
        if not report.passed:
            raise VerificationError(report)
        progress(ProgressEvent("Writing"))
        staged.commit()
    report.path = str(path)
    if staged.weights_files:
        names = " and ".join(map(str, staged.weights_files))
        report.notes.append(f"The weights exceed 2 GiB. Keep {names} next to the model.")
    return report

"""Export TensorFlow models to ONNX files that are verified and fast."""

import importlib
import os
from typing import TYPE_CHECKING, Any

from cnnx.errors import CnnxError as CnnxError
from cnnx.errors import UnsupportedOpsError as UnsupportedOpsError
from cnnx.garbage_collection import freeze_existing_objects

# onnxruntime sends telemetry by default, and reads this variable only at initialization.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"

if TYPE_CHECKING:
    from cnnx import reference as reference
    from cnnx.api.bench import bench as bench
    from cnnx.api.evaluate import evaluate as evaluate
    from cnnx.api.export import export as export
    from cnnx.api.inspect import inspect as inspect
    from cnnx.api.optimize import optimize as optimize
    from cnnx.api.quantize import quantize as quantize
    from cnnx.api.run import Stream as Stream
    from cnnx.api.run import run as run
    from cnnx.api.verify import verify as verify
    from cnnx.data import read_arrays as read_arrays
    from cnnx.evaluation.results import Evaluation as Evaluation
    from cnnx.quantization.report import BudgetError as BudgetError
    from cnnx.quantization.report import QuantizationReport as QuantizationReport
    from cnnx.runtime import Session as Session
    from cnnx.translate import Untranslatable as Untranslatable
    from cnnx.translate import register_handler as register_handler
    from cnnx.verification.report.results import Report as Report
    from cnnx.verification.report.results import VerificationError as VerificationError

_COMMANDS = ("bench", "evaluate", "export", "inspect", "optimize", "quantize", "run", "verify")
# These names are imported on first use, so that inference loads neither TensorFlow nor the passes.
_MODULE_BY_NAME = {name: f"cnnx.api.{name}" for name in _COMMANDS} | {
    "BudgetError": "cnnx.quantization.report",
    "Evaluation": "cnnx.evaluation.results",
    "QuantizationReport": "cnnx.quantization.report",
    "Report": "cnnx.verification.report.results",
    "Session": "cnnx.runtime",
    "Stream": "cnnx.api.run",
    "Untranslatable": "cnnx.translate",
    "VerificationError": "cnnx.verification.report.results",
    "read_arrays": "cnnx.data",
    "register_handler": "cnnx.translate",
}
__all__ = sorted(["CnnxError", "UnsupportedOpsError", "reference", *_MODULE_BY_NAME])


def __getattr__(name: str) -> Any:
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version("cnnx")
    if name == "reference":
        return importlib.import_module("cnnx.reference")
    if name in _MODULE_BY_NAME:
        with freeze_existing_objects():
            return getattr(importlib.import_module(_MODULE_BY_NAME[name]), name)
    raise AttributeError(f"module 'cnnx' has no attribute {name!r}")


def __dir__() -> list[str]:
    return __all__

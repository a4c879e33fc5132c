"""Build minimal ONNX files with known outputs, and run the command line in this process."""

import json

import numpy as np
import onnx
from onnx import numpy_helper
from typer.testing import CliRunner

from cnnx.cli import app


def save_text_model(path, signature, body="y = Identity(x)", metadata=None, **weights):
    """`signature` and `body` are in ONNX's text form."""
    model = onnx.parser.parse_model(
        f'<ir_version: 8, opset_import: ["" : 18]> main {signature} {{ {body} }}'
    )
    model.graph.initializer.extend(
        numpy_helper.from_array(np.asarray(array), name) for name, array in weights.items()
    )
    onnx.helper.set_model_props(model, metadata or {})
    onnx.save(model, path)
    return path


def save_identity_model(directory, shape, dtype="float", metadata=None):
    """Save a model whose output is the array that the data loaders produced."""
    spec = f"{dtype}[{shape}]"
    return save_text_model(
        directory / "identity.onnx", f"({spec} x) => ({spec} y)", metadata=metadata
    )


def save_small_cnn(path, batch="N"):
    rng = np.random.default_rng(0)
    return save_text_model(
        path,
        f"(float[{batch}, 3, 32, 32] x) => (float[{batch}, 4] y)",
        """
        ["wide/Conv"] a = Conv <pads = [2, 2, 2, 2]> (x, kernel)
        ["wide/Relu"] b = Relu(a)
        ["pool/GlobalAveragePool"] c = GlobalAveragePool(b)
        ["pool/Flatten"] d = Flatten(c)
        ["head/Gemm"] y = Gemm(d, weights, bias)
        """,
        kernel=rng.normal(size=(16, 3, 5, 5)).astype("float32"),
        weights=rng.normal(size=(16, 4)).astype("float32"),
        bias=np.zeros(4, "float32"),
    )


def run_cli(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def run_cli_json(*arguments):
    result = run_cli(*arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)

import numpy as np
import onnx
import onnx_ir as ir

from cnnx.onnx_io.serialization import serialize_model
from tests.passes.networks import NetworkBuilder


def test_serializes_all_weights_without_modifying_model():
    net = NetworkBuilder(0, 128)
    large = net.rng.normal(size=(300, 128)).astype("float32").T  # It is not C-contiguous.
    model = net.build_model(net.op.Add(net.op.MatMul(net.x, large), np.ones(300)))
    names = list(model.graph.initializers)
    written = onnx.load_from_string(serialize_model(model))
    onnx.checker.check_model(written, full_check=True)
    assert list(model.graph.initializers) == names
    expected = ir.to_proto(model).graph.initializer
    assert {t.name: t for t in written.graph.initializer} == {t.name: t for t in expected}

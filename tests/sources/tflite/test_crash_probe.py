"""Test that a file on which LiteRT aborts gives an error, instead of ending the process."""

import sys

import numpy as np
import pytest
from tensorflow.lite.python import schema_py_generated as schema

import cnnx


@pytest.mark.skipif(sys.platform != "linux", reason="The probe needs fork.")
def test_names_operator_that_aborts(builder, tmp_path, out):
    x = builder.add_input((1, 4), "int16", 1e-3)
    doubled, difference = (builder.add_tensor((1, 4), "int16", 2e-3) for _ in range(2))
    # The converter gives an all-zero constant a scale of zero.
    zeros = builder.add_constant(np.zeros((1, 4)), "int16", scale=0)
    y, options = builder.add_output((1, 4), "int16", 4e-3), schema.AddOptionsT(0, False)
    builder.add_operator("ADD", [x, x], [doubled], options)
    builder.add_operator("SUB", [zeros, doubled], [difference], schema.SubOptionsT(0, False))
    builder.add_operator("ADD", [difference, x], [y], options)
    with pytest.raises(
        cnnx.CnnxError, match=r"^LiteRT crashes with SIGABRT in 't2' \(SUB.*int16 0,"
    ):
        cnnx.export(builder.write_model(tmp_path), out)
    assert not out.exists()

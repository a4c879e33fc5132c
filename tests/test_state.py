import json

import numpy as np
import pytest

from cnnx.errors import CnnxError
from cnnx.state import StateVariable, create_initial_state, parse_state, serialize_state
from cnnx.tensor_spec import TensorSpec

SPECS = [
    TensorSpec(name, np.dtype(dtype), shape)
    for name, dtype, shape in [
        ("h", "float32", (1, 2)),
        ("step", "int8", ()),
        ("dynamic", "float32", ("N",)),
        ("huge", "float32", (1 << 40, 1 << 40)),
    ]
]


def format_entry(name="h", initial=0):
    return json.dumps([{"input": name, "output": "next", "initial": initial}])


def test_infinity_round_trips_as_standard_json():
    state = (StateVariable("h", "Infinity", [[-np.inf, 0.5]]), StateVariable("step", "next", 3))
    metadata = serialize_state(state)
    json.loads(metadata["cnnx.state"], parse_constant=pytest.fail)
    assert parse_state(metadata) == state
    feeds = create_initial_state(state, SPECS)
    np.testing.assert_array_equal(feeds["h"], np.float32([[-np.inf, 0.5]]), strict=True)
    np.testing.assert_array_equal(feeds["step"], np.int8(3), strict=True)


def test_stateless_file_has_no_metadata():
    assert serialize_state(()) == {}
    assert parse_state({}) == ()


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("[{", "expected a JSON list"),
        ("{}", "expected a JSON list"),
        ('[{"input": "h"}]', "expected a JSON list"),
        (format_entry(initial="0"), "must be a number"),
        (format_entry(name=["h"]), "unique name"),
        (json.dumps(json.loads(format_entry()) * 2), "unique name"),
        (format_entry("missing"), "no input 'missing'"),
        (format_entry("dynamic"), "static shape"),
        (format_entry("huge"), "exceeds the limit"),
        (format_entry(initial=[1, 2]), r"its shape is \[2\]"),
        (format_entry("step", 300), "does not fit"),
    ],
)
def test_rejects_invalid_metadata(text, reason):
    with pytest.raises(CnnxError, match=f"cnnx.state is invalid.*{reason}"):
        create_initial_state(parse_state({"cnnx.state": text}), SPECS)

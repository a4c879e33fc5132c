"""Check a file's `cnnx.state` against its source's state, since no test case reads that key."""

from collections.abc import Sequence

import numpy as np

from cnnx.metadata_keys import STATE_KEY
from cnnx.runtime import Session
from cnnx.state import StateVariable, create_initial_state, parse_state
from cnnx.verification.compared_graphs import ComparedGraphs
from cnnx.verification.report.results import Stage, StageFailure


def check_state_metadata(
    state: Sequence[StateVariable], compared: ComparedGraphs, session: Session
) -> None:
    """Raise `StageFailure` unless the file has the pairs and initial values of `state`."""
    inputs, outputs = compared.file.input_names, compared.file.output_names
    recorded = {variable.input: variable.output for variable in parse_state(session.metadata)}
    for variable in state:
        name, output = inputs[variable.input], outputs[variable.output]
        if recorded.get(name) != output:
            problem = f"the metadata {STATE_KEY} must feed output {output!r} to input {name!r}"
            raise StageFailure(Stage.CONVERSION, problem)
    initial = session.get_initial_state()
    for name, expected in create_initial_state(state, compared.inputs).items():
        if not np.array_equal(initial[inputs[name]], expected, equal_nan=True):
            raise StageFailure(
                Stage.CONVERSION,
                f"the initial value of {inputs[name]!r} in the metadata {STATE_KEY} differs from "
                "the source's state (if the model has run since the export, reset its state)",
            )
    if state and (extra := recorded.keys() - {inputs[variable.input] for variable in state}):
        problem = f"the metadata {STATE_KEY} lists {min(extra)!r}, which is no state in the source"
        raise StageFailure(Stage.CONVERSION, problem)

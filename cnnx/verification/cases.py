"""Test cases: input feeds with their expected outputs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from cnnx.data import Feeds
from cnnx.errors import CnnxError
from cnnx.source_protocol import LayerActivation
from cnnx.state import StateVariable, get_next_state
from cnnx.tensor_spec import Arrays, TensorSpec
from cnnx.verification.coverage.counter import CoverageCounter
from cnnx.verification.report.results import Feature

type Runner = Callable[[Arrays], Arrays]
type ActivationCapture = Callable[[Arrays], tuple[Arrays, list[LayerActivation]]]

_DATA_BATCH_SIZES = (1, 3, 4)
# Up to this many activation elements, every case is checked layer by layer.
_MAX_SMALL_ELEMENT_COUNT = 3_000_000


@dataclass(frozen=True)
class VerificationCase:
    feeds: Arrays
    expected_outputs: Arrays
    activations: list[LayerActivation] | None = None

    @property
    def element_count(self) -> int:
        return sum(layer.array.size for layer in self.activations or ())

    @property
    def is_small_model(self) -> bool:
        return self.element_count <= _MAX_SMALL_ELEMENT_COUNT

    @cached_property
    def finite_fraction(self) -> float:
        """The fraction of the expected elements that are not NaN or infinite, or 0 for none."""
        outputs = self.expected_outputs.values()
        count = sum(np.isfinite(y).sum() if y.dtype.kind == "f" else y.size for y in outputs)
        return count / max(sum(y.size for y in outputs), 1)


@dataclass
class CaseRunner:
    """Runs the source. The accepted cases are consecutive calls, starting from `state_feeds`."""

    run: Runner
    capture: ActivationCapture | None = None
    state: Sequence[StateVariable] = ()
    state_feeds: Arrays = field(default_factory=dict)
    _accepted_count: int = 0

    def run_case(self, feeds: Arrays) -> VerificationCase:
        feeds = feeds | self.state_feeds
        results = self.capture(feeds) if self.capture else (self.run(feeds), None)
        return VerificationCase(feeds, *results)

    def accept_case(self, case: VerificationCase) -> VerificationCase:
        self._accepted_count += 1
        self.state_feeds = get_next_state(self.state, case.expected_outputs)
        # The initial state is usually zero, so it hides the weights that read it.
        if not case.is_small_model and self._accepted_count > bool(self.state):
            self.capture = None
        return case


@dataclass
class VerificationSuite:
    cases: list[VerificationCase]
    input_description: str
    notes: list[str] = field(default_factory=list)
    counter: CoverageCounter = field(default_factory=CoverageCounter)


def create_suite_from_data(
    feeds: Feeds, inputs: Sequence[TensorSpec], runner: CaseRunner
) -> VerificationSuite:
    batches = feeds.iterate_feeds(iter(_DATA_BATCH_SIZES))
    if not (cases := [runner.accept_case(runner.run_case(batch)) for batch in batches]):
        raise CnnxError(" ".join(["The data contains no sample to verify on.", *feeds.notes[-1:]]))
    description = f"the first samples of the data: {format_shapes(cases)}"
    suite = VerificationSuite(cases, description, feeds.notes)
    for spec, case in ((spec, case) for spec in inputs for case in cases):
        for dim, size in zip(spec.shape or (), case.feeds[spec.name].shape, strict=False):
            if isinstance(dim, str):
                suite.counter.add(Feature.SIZE, f"{dim} (a size below the data's)", size == 1)
    return suite


def format_shapes(cases: list[VerificationCase]) -> str:
    shapes = (" + ".join(str(list(x.shape)) for x in case.feeds.values()) for case in cases)
    return ", ".join(dict.fromkeys(shapes))

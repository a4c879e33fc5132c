import pytest

from cnnx.quantization import mixed_precision, quantizer
from cnnx.runtime.latency import LatencyComparison


class FakeClock:
    """Replace `compare_latency` with results that the test sets."""

    def __init__(self):
        self.is_int8_faster = True
        self.is_float_faster_by_class = iter(())

    def compare_models(self, *_):
        if self.is_int8_faster:
            return LatencyComparison(2e-3, 1e-3, 2.0, True)
        return LatencyComparison(1e-3, 2e-3, 0.5, False)

    def compare_layer_class(self, *_):
        return LatencyComparison(1e-3, 1e-3, 1.0, next(self.is_float_faster_by_class, False))


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    clock = FakeClock()
    monkeypatch.setattr(quantizer, "compare_latency", clock.compare_models)
    monkeypatch.setattr(mixed_precision, "compare_latency", clock.compare_layer_class)
    return clock

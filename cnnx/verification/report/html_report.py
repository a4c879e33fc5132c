"""Render a report as one HTML page, without scripts or external resources."""

import math
from dataclasses import dataclass

from cnnx.html_templates import create_template_environment
from cnnx.messages import format_list, format_option
from cnnx.verification.diagnostics.heat_map import HeatMap
from cnnx.verification.report.results import MAX_ERROR_RATIO, Check, ErrorUnit, Report

_MIN_AXIS_EXPONENTS = (-8, -5)
_MIN_ERROR, _MAX_ERROR = 1e-10, 1e2
_MAX_LABEL_COUNT = 6


@dataclass(frozen=True)
class _Mark:
    """One subgraph's check, in plot coordinates."""

    check: Check
    x: float
    error: float
    noise: float
    limit: float


class _Plot:
    """Each subgraph's relative error and rounding error, on a logarithmic scale."""

    width, height = 880, 220

    def __init__(self, checks: list[Check]):
        noises = [c.noise if 0 < c.noise < math.inf else _MIN_ERROR for c in checks]
        rows = [(n * c.error, n, MAX_ERROR_RATIO * n) for c, n in zip(checks, noises, strict=True)]
        exponents = [_compute_exponent(error) for row in rows for error in row if error]
        self._low = _MIN_AXIS_EXPONENTS[0]
        self._high = max(_MIN_AXIS_EXPONENTS[1], math.ceil(max(exponents)))
        self.step = self.width / len(checks)
        self.marks = [
            _Mark(check, (index + 0.5) * self.step, *map(self._compute_y, rows[index]))
            for index, check in enumerate(checks)
        ]
        self.ticks = [(n, self._compute_y(10.0**n)) for n in range(self._low, self._high + 1)]
        self.labeled_marks = self.marks[:: math.ceil(len(checks) / _MAX_LABEL_COUNT)]

    def _compute_y(self, error: float) -> float:
        fraction = max(_compute_exponent(error) - self._low, 0) / (self._high - self._low)
        return round(self.height * (1 - fraction), 1)


def _compute_exponent(error: float) -> float:
    return math.log10(min(max(error, _MIN_ERROR), _MAX_ERROR))


def _select_color(error: float, heat_map: HeatMap) -> str:
    """Return gray for an `error` within the limit, and yellow to dark red above the limit."""
    if error <= MAX_ERROR_RATIO:
        return "#e8ecf1"
    intensity = math.log(error / MAX_ERROR_RATIO, max(max(heat_map.channels) / MAX_ERROR_RATIO, 2))
    return f"hsl({50 * (1 - intensity):.0f} 90% {80 - 42 * intensity:.0f}%)"


def render_html_report(report: Report) -> str:
    environment = create_template_environment(__package__)
    environment.filters |= {"select_color": _select_color, "format_list": format_list}
    environment.globals["format_option"] = format_option
    plot = _Plot(report.stretches) if report.stretches else None
    template = environment.get_template("report.html.jinja")
    return template.render(report=report, plot=plot, limit=MAX_ERROR_RATIO, units=ErrorUnit)

"""A Markdown table, printed row by row, that ends with the geometric mean of each ratio."""

import statistics


def format_milliseconds(seconds: list[float]) -> str:
    value = statistics.median(seconds) * 1e3
    return f"{value:.3g}" if value < 1000 else f"{value:.0f}"


class MarkdownTable:
    def __init__(self, title: str, columns: list[str], ratios: list[str]):
        self._columns = columns
        self._ratios: list[list[float]] = [[] for _ in ratios]
        _print_row([title, *columns, *ratios])
        _print_row(["---"] * (1 + len(columns) + len(ratios)))

    def add_row(self, name: str, cells: list[str], ratios: list[float | None]) -> None:
        for column, ratio in zip(self._ratios, ratios, strict=True):
            column.extend([ratio] if ratio else [])
        _print_row([name, *cells, *(f"{ratio:.2f}x" if ratio else "" for ratio in ratios)])

    def print_means(self) -> None:
        means = (f"**{statistics.geometric_mean(c):.2f}x**" if c else "" for c in self._ratios)
        _print_row(["geometric mean", *[""] * len(self._columns), *means])


def _print_row(cells: list[str]) -> None:
    print("|", " | ".join(cells), "|", flush=True)

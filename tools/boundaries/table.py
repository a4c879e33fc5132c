"""A table of boundary cases."""

from collections.abc import Callable

from tools.boundaries.comparison import BoundaryCase
from tools.boundaries.operands import Operand


class CaseTable(dict[str, BoundaryCase]):
    def add(self, operands: list[Operand], functions: dict[str, Callable], **options) -> None:
        """Add a case for each of `functions`, named with the first operand's dtype as a suffix."""
        for function_name, function in functions.items():
            name = f"{function_name}_{operands[0].dtype}"
            assert name not in self, name
            self[name] = BoundaryCase(function, operands, **options)

"""Progress events, which every stage can emit."""

from collections.abc import Callable
from typing import Self

type Progress = Callable[[ProgressEvent], None]


class ProgressEvent(str):
    """The display text of a stage. `completed` and `total` count its steps, if it has any."""

    stage: str
    completed: int
    total: int | None

    def __new__(cls, stage: str, completed: int = 0, total: int | None = None) -> Self:
        event = super().__new__(cls, stage if total is None else f"{stage} {completed:,}/{total:,}")
        event.stage, event.completed, event.total = stage, completed, total
        return event


def ignore_progress(event: ProgressEvent) -> None:
    pass

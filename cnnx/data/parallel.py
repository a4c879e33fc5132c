"""Apply a function to items on several threads, in order and in bounded memory."""

import contextvars
import math
import os
import sys
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable
from functools import cache
from pathlib import Path

# One item runs and one waits per worker, so that a slow item does not leave the others idle.
_PENDING_PER_WORKER = 2
_CGROUP_CPU_LIMIT = Path("/sys/fs/cgroup/cpu.max")
_thread_state = threading.local()


def count_usable_cores() -> int:
    """Return the cores that the affinity and the CPU quota allow; in a worker, its share."""
    if (share := getattr(_thread_state, "core_count", None)) is not None:
        return share
    return min(os.process_cpu_count() or 1, _read_cpu_quota() or sys.maxsize)


@cache
def _read_cpu_quota() -> int | None:
    try:
        quota, period = map(int, _CGROUP_CPU_LIMIT.read_text().split())
    except OSError, ValueError:  # An unlimited quota is the word "max".
        return None
    return math.ceil(quota / period)


def map_in_order[T, R](
    function: Callable[[T], R], items: Iterable[T], worker_count: int
) -> Generator[R]:
    """Yield `function(item)` for each of `items`, with at most `2 * worker_count` pending.

    The calling thread advances `items`. An exception from either is raised after all earlier
    results. With one worker, the calling thread does all the work.
    """
    if worker_count <= 1:
        yield from map(function, items)
        return
    from concurrent.futures import Future, ThreadPoolExecutor

    share = max(1, count_usable_cores() // worker_count)
    pool = ThreadPoolExecutor(worker_count, "cnnx", setattr, (_thread_state, "core_count", share))
    pending: deque[Future[R]] = deque()
    iterator = iter(items)
    try:
        while True:
            try:
                item = next(iterator)
            except StopIteration:
                break
            except Exception as error:
                pending.append(Future())
                pending[-1].set_exception(error)
                break
            pending.append(pool.submit(contextvars.copy_context().run, function, item))
            if len(pending) >= _PENDING_PER_WORKER * worker_count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)

import itertools
import os
import threading

import pytest

from cnnx.data import parallel
from cnnx.data.parallel import count_usable_cores, map_in_order
from cnnx.messages import IS_COMMAND_LINE

TIMEOUT = 30


def test_preserves_order_when_a_later_item_finishes_first():
    second_finished = threading.Event()

    def square(item):
        if item == 0:
            assert second_finished.wait(TIMEOUT)
        second_finished.set()
        return item**2

    assert list(map_in_order(square, range(9), 2)) == [item**2 for item in range(9)]


def test_bounds_read_ahead_and_joins_workers_on_close():
    items, thread_count = itertools.count(), threading.active_count()
    results = map_in_order(str, items, 3)
    assert next(results) == "0"
    results.close()
    assert next(items) == 6
    assert threading.active_count() == thread_count


@pytest.mark.parametrize("fails_in_items", [False, True])
def test_yields_earlier_results_before_an_error(fails_in_items):
    def invert(item):
        return 1 / item

    items = [4, 2, 0, 1]
    arguments = (float, map(invert, items)) if fails_in_items else (invert, items)
    actual = []
    with pytest.raises(ZeroDivisionError):
        actual.extend(map_in_order(*arguments, 4))
    assert actual == [0.25, 0.5]


def test_keyboard_interrupt_joins_workers():
    def iterate_items():
        yield from range(3)
        raise KeyboardInterrupt

    thread_count = threading.active_count()
    with pytest.raises(KeyboardInterrupt):
        list(map_in_order(str, iterate_items(), 2))
    assert threading.active_count() == thread_count


def test_workers_inherit_context_variables():
    with IS_COMMAND_LINE.set(True):
        assert list(map_in_order(lambda _: IS_COMMAND_LINE.get(), range(2), 2)) == [True, True]


@pytest.mark.parametrize(("limit", "expected"), [("max 100000", 16), ("550000 100000", 6)])
def test_core_count_follows_quota_and_is_divided_among_workers(
    tmp_path, monkeypatch, limit, expected
):
    (tmp_path / "cpu.max").write_text(limit)
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    monkeypatch.setattr(parallel, "_CGROUP_CPU_LIMIT", tmp_path / "cpu.max")
    monkeypatch.setattr(parallel, "_read_cpu_quota", parallel._read_cpu_quota.__wrapped__)
    assert count_usable_cores() == expected
    assert list(map_in_order(lambda _: count_usable_cores(), [0], 2)) == [expected // 2]

import os
import time

import pytest

from fpvit.base.workers import ordered_map


def test_an_item_that_kills_its_worker_costs_only_itself():
    def fragile(number):
        return os._exit(1) if number == 7 else number * number

    results = list(ordered_map(fragile, range(30), 2, on_crash=lambda number: None))
    assert results == [None if number == 7 else number * number for number in range(30)]


def test_a_slow_consumer_holds_the_workers_back():
    numbers = iter(range(10_000))
    assert next(ordered_map(abs, numbers, 2)) == 0
    assert next(numbers) <= 8


@pytest.mark.slow
def test_long_items_do_not_outlive_their_consumer():
    results = ordered_map(time.sleep, [0, 600, 600], 2, long_items=True)
    next(results)
    started = time.monotonic()
    results.close()
    assert list(ordered_map(abs, [-1, -2], 2)) == [1, 2]
    assert time.monotonic() - started < 300

import itertools
import os
import time

import loky
import pytest

from fpvit.base.workers import map_in_chunks, ordered_map


@pytest.mark.parametrize(("mapped", "fatal"), [(ordered_map, 7), (map_in_chunks, 13)])
def test_an_item_that_kills_its_worker_costs_only_itself(mapped, fatal):
    def fragile(number):
        return os._exit(1) if number == fatal else number * number

    results = list(mapped(fragile, range(30), 2, on_crash=lambda number: None))
    assert results == [None if number == fatal else number * number for number in range(30)]


def test_chunks_keep_the_order_and_read_a_bounded_way_ahead():
    for count in (0, 1, 8, 9, 12, 15):
        assert list(map_in_chunks(abs, range(0, -count, -1), 2, abs)) == list(range(count))
    numbers = iter(range(10_000))
    assert list(itertools.islice(map_in_chunks(abs, numbers, 2, abs), 100)) == list(range(100))
    assert next(numbers) <= 100 + 32


def test_a_slow_consumer_holds_the_workers_back():
    numbers = iter(range(10_000))
    assert next(ordered_map(abs, numbers, 2)) == 0
    assert next(numbers) <= 8


@pytest.mark.slow
@pytest.mark.filterwarnings("error")
def test_a_worker_that_keeps_half_a_gigabyte_is_not_taken_for_a_leak():
    def keep(_):
        vars(os).setdefault("kept", b"x" * (500 << 20))
        time.sleep(0.6)  # loky looks at a worker's memory once a second.
        return os.getpid()

    assert len(set(ordered_map(keep, range(12), 2))) <= 2
    loky.get_reusable_executor(reuse=True).shutdown(kill_workers=True)


@pytest.mark.slow
def test_long_items_do_not_outlive_their_consumer():
    results = ordered_map(time.sleep, [0, 600, 600], 2, long_items=True)
    next(results)
    started = time.monotonic()
    results.close()
    assert list(ordered_map(abs, [-1, -2], 2)) == [1, 2]
    assert time.monotonic() - started < 300


@pytest.mark.slow
def test_the_crash_of_a_worker_that_replaced_an_idle_one_shows_at_once():
    assert list(ordered_map(abs, [-1], 2)) == [1]
    pool = loky.get_reusable_executor(reuse=True)
    for _ in range(2):
        pool._call_queue.put(None)  # A worker then leaves as it does after its idle time.
    while pool._processes:
        time.sleep(0.05)
    time.sleep(0.5)  # By then loky is waiting again, with no worker to watch.
    started = time.monotonic()
    with pytest.raises(loky.BrokenProcessPool):
        list(ordered_map(os._exit, [1], 2))
    assert time.monotonic() - started < 45  # The other worker's idle time ends after 60 s.

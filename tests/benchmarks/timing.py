"""Times fpvit and its peers in turn."""

import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field

_SETTLE_S = 0.3  # OpenMP's threads spin for 0.2 s after their work, on the cores of the next.
_LEAST_S = 0.5


@dataclass
class Contest:
    """Each function does `work` units and waits for its result."""

    work: float
    unit: str
    ours: Callable
    peers: dict[str, Callable]  # One peer in its settings. The fastest counts.
    check: Callable  # Of the first results of ours and of a peer, and that peer's name.
    beside: dict[str, Callable] = field(default_factory=dict)  # Shown, and not held to the check.
    ceiling: float | None = None  # Units a second at the device's limit.


def seconds(function):
    """Of one call: the median of as many as fill half a second."""
    time.sleep(_SETTLE_S)
    times = []
    while sum(times) < _LEAST_S:
        started = time.perf_counter()
        function()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def race(contest, rounds):
    """Units a second. Settings that take over twice the best one's time are timed once."""
    first = contest.ours()
    contest.ours()
    trials = {}
    for name, peer in (contest.peers | contest.beside).items():
        result = peer()
        if name in contest.peers:
            contest.check(first, result, name)
        peer()  # torch.compile may compile again at a second call.
        trials[name] = seconds(peer)
    best = min(trials[name] for name in contest.peers)
    running = {"fpvit": contest.ours} | contest.peers | contest.beside
    running = {name: f for name, f in running.items() if trials.get(name, 0) < 2 * best}
    times = [{name: seconds(f) for name, f in running.items()} for _ in range(rounds)]
    medians = {name: statistics.median(one[name] for one in times) for name in running}
    return {name: contest.work / time_s for name, time_s in (trials | medians).items()}

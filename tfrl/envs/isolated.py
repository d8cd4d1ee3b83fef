"""An environment that has the global random generators to itself."""

from collections.abc import Callable
from typing import Any

from tfrl.base import reaper
from tfrl.base.global_random import Stream

_STRIDE = 0x4F1BBCDD  # 2**31 over the golden ratio, so that neighbouring seeds stay apart.


class Isolated:
    """What it draws from `np.random` and `random` follows from the seed of its reset alone.

    It stands in for an environment or a game only where tfrl plays it, so users never see it.
    """

    def __init__(self, env: Any) -> None:
        self.env, self.stream = env, Stream()
        # One that calls `np.random.seed(seed)` may do so with None too, which would seed it from
        # the operating system. So it gets a seed for every episode.
        self.next_seed: int | None = None

    def reset(self, **options: Any) -> Any:
        if (seed := options.get("seed")) is not None:
            self.stream = Stream(seed)
            with self.stream, reaper.watching_children():
                outcome = self.env.reset(**options)
            self.next_seed = _after(seed) if self.stream.was_seeded else None
            return outcome
        if self.next_seed is not None:
            options["seed"], self.next_seed = self.next_seed, _after(self.next_seed)
        with self.stream:
            return self.env.reset(**options)

    def step(self, action: Any) -> Any:
        with self.stream:
            return self.env.step(action)

    def call(self, fn: Callable[[Any], Any]) -> Any:
        with self.stream:
            return fn(self.env)


def _after(seed: int) -> int:
    return (seed + _STRIDE) % 2**31

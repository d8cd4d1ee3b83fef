"""What an environment costs to make, to hold and to step, from its first copies.

How far a probe plays never depends on the clock, since the copy may remember it.
"""

import collections
import contextlib
import copy
import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import psutil

from tfrl.base.global_random import Stream
from tfrl.envs.games import Game
from tfrl.envs.isolated import Isolated
from tfrl.envs.making import close_env, innermost
from tfrl.specs.masks import mask_in, random_action
from tfrl.specs.task import MASK_KEY

_TIMED_STEPS = 4
_EPISODES, ENOUGH_STEPS = 8, 500
LONGEST = 256  # Steps at which a probed episode is cut off.


class Copy(NamedTuple):
    seconds: float = 0.0
    megabytes: float = 0.0
    problem: str = ""  # Why there can be no second one.


def second_copy(first: Any, make: Callable[[], Any]) -> Copy:
    """The first copy's own cost would include importing the simulator."""
    process = psutil.Process()
    began, before = time.perf_counter(), process.memory_info().rss
    try:
        second = make()
    except Exception as error:
        return Copy(problem=f"making a second one raised {error!r}")
    cost = Copy(time.perf_counter() - began, (process.memory_info().rss - before) / 2**20)
    if innermost(second) is innermost(first):
        return Copy(problem="every copy is the same object")
    close_env(second)
    return cost


def step_seconds(env: Any) -> float:
    """The quickest of a few random steps, which other work on the machine disturbs least.

    It is 0 where a random action may be illegal, or a step fails: sampling will report that.
    """
    if MASK_KEY in getattr(env.observation_space, "spaces", ()):
        return 0.0
    times: list[float] = []
    with contextlib.suppress(Exception):
        actions = copy.deepcopy(env.action_space)
        actions.seed(0)
        (env := Isolated(env)).reset(seed=0)
        for _ in range(_TIMED_STEPS):
            action, began = actions.sample(), time.perf_counter()
            _, _, terminated, truncated, _ = env.step(action)
            times.append(time.perf_counter() - began)
            if terminated or truncated:
                break
    return min(times, default=0.0)


def first_info(env: Any) -> Any:
    """That of one random step."""
    actions, env = _seeded(env.action_space, 0), Isolated(env)
    return env.step(random_action(actions, mask_in(env.reset(seed=0)[0])))[-1]


def episode_lengths(env: Any) -> list[int]:
    """Of a few episodes of random play, always the same, in fewer steps than a default batch has.
    Empty if a step fails, which sampling will report."""
    lengths, play = list[int](), _game_length if isinstance(env, Game) else _length
    try:
        while len(lengths) < _EPISODES and sum(lengths) < ENOUGH_STEPS:
            lengths.append(play(env, len(lengths)))
    except Exception:
        return []
    return lengths


def _length(env: Any, seed: int) -> int:
    actions, env = _seeded(env.action_space, seed), Isolated(env)
    (obs, _), length, ends = env.reset(seed=seed), 0, [False]
    while length < LONGEST and not any(ends):
        obs, _, *ends, _ = env.step(random_action(actions, mask_in(obs)))
        length += 1
    return length


def _game_length(game: Game, seed: int) -> int:
    """The most actions that one agent took."""
    actions = functools.cache(lambda agent: _seeded(game.space("action", agent), seed))
    counts, is_over = collections.Counter[Any](), False
    with Stream(seed):
        turns, _ = game.reset(seed=seed)
        while max(counts.values(), default=0) < LONGEST and not is_over:
            acting = [turn for turn in turns if not turn.is_last]
            chosen = {x.agent: random_action(actions(x.agent), x.given_mask) for x in acting}
            counts.update(chosen.keys())
            turns, _, is_over, *_ = game.step(chosen)
    return max(counts.values())


def _seeded(space: Any, seed: int) -> Any:
    (space := copy.deepcopy(space)).seed(seed)
    return space

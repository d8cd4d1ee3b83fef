"""Finds the wrappers behind which a policy would not do in serving what it did in training."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import gymnasium
import numpy as np
from gymnasium.utils.env_checker import data_equivalence
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from tfrl.configs.wrappers import ONLY_WATCH
from tfrl.envs.casting import random_actions
from tfrl.envs.games import is_game, open_game
from tfrl.envs.making import close_env
from tfrl.envs.taping import REWARDS, Call, Snapshot, taped
from tfrl.envs.wrapping import is_gyms, layers
from tfrl.specs.masks import mask_in, random_action

_STEPS = 8  # Of each of two episodes.
_PAST = 32  # Times that an episode is replayed, since statistics may wait for a warm-up.
_REPEATS = 8  # Of a replay, to tell a difference from a wrapper's own noise.
_LIBRARIES = "gymnasium", "gym", "pettingzoo", "tfrl"
_GIVEN_A_FUNCTION = "TransformObservation", "TransformReward"
_KEEPERS = "FrameStackObservation", "FrameStack", "DelayObservation"  # Of observations, uncopied.
_STATISTICS = (
    "The wrapper {} keeps statistics of earlier episodes. They are not part of the policy, which "
    "would get other observations or rewards in serving than in training. Take it out of "
    "`wrappers`, or out of the code that makes the environment, with any clipping that relies on "
    "it. tfrl normalises observations and rewards itself, and stores that with the policy."
)
_REUSE = (
    "The environment reuses the array that it returns, and so overwrites the earlier observations "
    "that the wrapper {} keeps. Return a copy from `reset` and `step`, or put "
    "TransformObservation(env, copy.deepcopy, None) beneath that wrapper."
)


def wrapper_names(env: Any) -> tuple[str, ...]:
    """Of the wrappers that may change what a policy sees or does, the innermost first."""
    classes = [type(x) for x in layers(env)[-2::-1] if isinstance(x, gymnasium.Wrapper)]
    theirs = (x.__name__ for x in classes if not x.__module__.startswith("tfrl."))
    return tuple(name for name in theirs if name not in ONLY_WATCH)


def normalizing_wrapper(env: Any) -> str | None:
    """The fault of Gymnasium's own wrappers with statistics, which shows without playing."""
    chain = layers(env)
    for layer in itertools.chain(chain, *_copies(chain[-1])):
        is_known = is_gyms(layer, "NormalizeObservation", "NormalizeReward")
        if is_known and getattr(layer, "_update_running_mean", True):  # Or it is a fixed function.
            return _STATISTICS.format(type(layer).__name__)
    return None


def wrapper_fault(env: Any) -> str | None:
    """What is wrong and how to mend it, if anything is. It may play `env` for a few steps."""
    if fault := normalizing_wrapper(env):
        return fault
    chain = layers(env)
    # What cannot be made, played or copied here shows no fault. Sampling reports a broken step.
    with contextlib.suppress(Exception):
        if isinstance(chain[-1], AsyncVectorEnv):  # Its own are in other processes.
            with contextlib.ExitStack() as cleanup:
                cleanup.callback(close_env, another := chain[-1].env_fns[0]())
                if fault := wrapper_fault(another):
                    return fault
    with contextlib.suppress(Exception):
        wrappers = [x for each in [*_copies(chain[-1])[:1], chain] for x in _unknown(each)]
        return next(_tried(env, wrappers), None)
    return None


def _copies(env: Any) -> list[list[Any]]:
    return [layers(each) for each in env.envs] if isinstance(env, SyncVectorEnv) else []


def _unknown(chain: Sequence[Any]) -> Iterator[tuple[Sequence[Any], Snapshot]]:
    """Each wrapper that has to be tried, the innermost first, with all that is beneath it."""
    for i, wrapper in reversed(list(enumerate(chain[:-1]))):
        cls = type(wrapper)
        is_own = cls.__module__.split(".")[0] not in _LIBRARIES or cls.__name__ in _GIVEN_A_FUNCTION
        # A copy that is collected could close what it shares with the original.
        if (is_own or is_gyms(wrapper, *_KEEPERS)) and not hasattr(cls, "__del__"):
            with contextlib.suppress(Exception):
                yield chain[i:], Snapshot(wrapper, chain[i + 1 :])


def _tried(env: Any, wrappers: Sequence[tuple[Sequence[Any], Snapshot]]) -> Iterator[str]:
    if not wrappers:
        return
    watched = {id(x): x for chain, _ in wrappers for x in chain[:2]}
    tapes = []
    for seed in 0, 1:
        with contextlib.ExitStack() as stack:
            tapes.append({key: stack.enter_context(taped(x)) for key, x in watched.items()})
            _play(env, seed)
    for (wrapper, inner, *_), before in wrappers:
        with contextlib.suppress(Exception):
            episodes = [(tape[id(wrapper)], tape[id(inner)]) for tape in tapes]
            keeps_something = is_gyms(wrapper, *_KEEPERS) or before.is_outdated()
            if keeps_something and (fault := _replayed(before, *episodes)):
                yield fault.format(type(wrapper).__name__)


def _replayed(wrapper: Snapshot, first: Any, second: Any) -> str | None:
    def after(past: Any) -> Callable[[], Any]:
        # An episode in between lets a short memory pass, such as that of the last action.
        episodes = [(past[0], _ended(past[1]))] * _PAST + [first, first]
        return lambda: wrapper.replay(episodes, False)[len(first[0]) // 2 :]

    def given(episode: Any, reusing: bool) -> Callable[[], Any]:
        return lambda: wrapper.replay([episode], reusing)

    asked, answered = first
    if _differ(after(first), after((asked, [_changed(x, second[1]) for x in answered]))):
        return _STATISTICS
    is_overwritten = any(_differ(given(x, False), given(x, True)) for x in (first, second))
    return _REUSE if is_overwritten else None


def _differ(one: Callable[[], Any], other: Callable[[], Any]) -> bool:
    """Whether each always gives the same, and the two do not."""
    results = {one: one(), other: other()}
    return not data_equivalence(results[one], results[other], exact=True) and all(
        data_equivalence(give(), result, exact=True)
        for give, result in [*results.items()] * _REPEATS
    )


def _changed(call: Call, others: Sequence[Call]) -> Call:
    """With a larger observation from another episode, and a higher reward.

    The episode keeps its length and its end, so whatever only counts steps sees no change.
    """
    if call.method == "observe":
        same = (x for x in reversed(others) if (x.method, x.args) == (call.method, call.args))
        return next(same, call)
    if call.method == "reset":
        return call
    if not isinstance(call.result, tuple):  # A game of turns.
        return call._replace(shown=call.shown | {x: _higher(call.shown[x]) for x in REWARDS})
    (obs, reward, *rest), seen = call.result, others[-1].result[0]
    if isinstance(reward, Mapping):  # By agent.
        seen = {agent: seen.get(agent, own) for agent, own in obs.items()}
    return call._replace(result=(_larger(seen), _higher(reward), *rest))


def _larger(obs: Any) -> Any:
    """So that a running maximum moves too."""
    if isinstance(obs, Mapping):
        return {key: _larger(x) for key, x in obs.items()}
    return 3 * obs if isinstance(obs, np.ndarray) and obs.dtype.kind == "f" else obs


def _ended(calls: Sequence[Call]) -> list[Call]:
    """With a single agent's last step truncated, since statistics may move only then."""
    *others, last = calls
    if last.method == "step" and isinstance(last.result, tuple) and last.result[3] is False:
        last = last._replace(result=(*last.result[:3], True, *last.result[4:]))
    return [*others, last]


def _higher(reward: Any) -> Any:
    return {k: x + 1 for k, x in reward.items()} if isinstance(reward, Mapping) else reward + 1


def _play(env: Any, seed: int) -> None:
    game = open_game(env) if is_game(env) else None
    if not game:
        space = copy.deepcopy(env.action_space)
        space.seed(seed)
    obs, _ = (game or env).reset(seed=seed)
    for step in range(_STEPS):
        if game:
            obs, _, *ends, _ = game.step(random_actions(game, obs, seed * _STEPS + step))
        else:
            obs, _, *ends, _ = env.step(random_action(space, mask_in(obs)))
        if any(ends):
            return

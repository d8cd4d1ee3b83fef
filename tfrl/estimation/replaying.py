"""What a policy would have done at each logged step, having seen the episode up to there."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from tfrl.base.errors import DataError
from tfrl.base.global_random import Stream
from tfrl.estimation.log import Log
from tfrl.serving.controller import Controller
from tfrl.serving.policy import Policy

# From the logged rows whose observations are shown, and a state or None, to actions and a state.
Player = Callable[[np.ndarray, Any], tuple[np.ndarray, Any]]

_BATCH = 2048  # Rows in one call of the model.


class Replayed(NamedTuple):
    chosen: np.ndarray  # [N, D, action_size]: D draws, or one if it never differs from itself.
    player: Player | None  # Only if it has a memory, since `chosen` has all that any other does.


def of_policy(
    policy: Policy, log: Log, seed: int, explore: bool | None, target_return: float | None = None
) -> Replayed:
    """Its memory is told the actions that were really taken."""
    explore = policy.description.acts == "sampled" if explore is None else explore
    size, draws = log.task.action_size, _draws(log) if explore else 1
    play, state = _policy_player(policy, log, seed, explore, target_return), None
    chosen = np.empty((log.size, draws, size), np.float32)
    for step in log.streams(_BATCH // draws):
        actions, state = play(rows := np.maximum(step, 0).repeat(draws), state)
        chosen[step[step >= 0]] = actions.reshape(len(step), draws, -1)[step >= 0]
        state[:, :size] = log.actions[rows]
    return Replayed(chosen, play if policy.description.remembers else None)


def _policy_player(
    policy: Policy, log: Log, seed: int, explore: bool, target_return: float | None
) -> Player:
    about, task, random = policy.description, log.task, np.random.default_rng([seed, 1])
    asked, paid = policy.asked_inputs(target_return), log.before(log.rewards).astype(np.float32)

    def play(rows: np.ndarray, state: Any) -> tuple[np.ndarray, Any]:
        state = np.zeros((len(rows), about.state_size), np.float32) if state is None else state
        inputs = {field.name: x[rows] for field, x in zip(task.obs.fields, log.obs, strict=True)}
        inputs |= {"reward": paid[rows], "is_first": log.t[rows] == 0, "state": state}
        inputs |= {name: x.repeat(len(rows)) for name, x in asked.items()}
        if explore:
            inputs["noise"] = random.random((len(rows), about.noise_size), np.float32)
        outputs = policy.run("sample" if explore else "serving_default", inputs)
        actions = task.action_vector([outputs[field.name] for field in task.action.fields])
        return actions, np.array(outputs["next_state"], np.float32)

    return play


def of_rule(rule: Any, log: Log, seed: int) -> Replayed:
    """Its actions may lie outside the log's space, which is often only the range of those taken."""
    controller, stream = Controller(rule, log.task), Stream(seed, 1)

    def play(rows: np.ndarray, states: Any) -> tuple[np.ndarray, Any]:
        with stream:
            pairs = zip(rows, states or [None] * len(rows), strict=True)
            actions, states = zip(*(_wanted(controller, log, *x) for x in pairs), strict=True)
        return _vectors(log, actions), states

    def once() -> np.ndarray:
        actions, state = [], None
        for row in range(log.size):
            leaves, state = _wanted(controller, log, row, state)
            actions.append(leaves)
        return _vectors(log, actions)

    with Stream(seed, 0):
        draws = [once(), once()]
        is_random = not np.array_equal(draws[0], draws[1])
        draws = draws + [once() for _ in range(_draws(log) - 2)] if is_random else draws[:1]
    return Replayed(np.stack(draws, 1), play if isinstance(rule, type) else None)


def _wanted(controller: Controller, log: Log, row: int, state: Any) -> tuple[Any, Any]:
    obs = log.task.obs.observation([leaf[row] for leaf in log.obs])
    return controller.wanted(obs, state if log.t[row] else None)


def _vectors(log: Log, actions: Any) -> np.ndarray:
    vectors = log.task.action_vector([np.array(leaf) for leaf in zip(*actions, strict=True)])
    if not np.isfinite(vectors).all():
        raise DataError("The controller gave an action that is not a finite number.")
    return vectors


def _draws(log: Log) -> int:
    return int(np.clip(10**6 // log.size, 2, 64))

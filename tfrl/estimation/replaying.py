"""What a policy would have done at each logged step, having seen the episode up to there.

The result is `[N, D, action_size]`: D draws, or one if the policy never differs from itself.
"""

from typing import Any

import numpy as np

from tfrl.base.errors import DataError
from tfrl.base.global_random import Stream
from tfrl.estimation.log import Log
from tfrl.serving.controller import Controller
from tfrl.serving.policy import Policy

_BATCH = 2048  # Rows in one call of the model.


def of_policy(
    policy: Policy, log: Log, seed: int, explore: bool | None, target_return: float | None
) -> np.ndarray:
    """Its memory is told the actions that were really taken."""
    about, task, random = policy.description, log.task, np.random.default_rng([seed, 1])
    explore = about.acts == "sampled" if explore is None else explore
    draws, asked = _draws(log) if explore else 1, policy.asked_inputs(target_return)
    grid, paid = log.streams(_BATCH // draws), log.before(log.rewards).astype(np.float32)
    chosen = np.empty((log.size, draws, task.action_size), np.float32)
    state = np.zeros((grid.shape[1] * draws, about.state_size), np.float32)
    for step in grid:
        rows = np.maximum(step, 0).repeat(draws)
        inputs = {field.name: x[rows] for field, x in zip(task.obs.fields, log.obs, strict=True)}
        inputs |= {"reward": paid[rows], "is_first": log.t[rows] == 0, "state": state}
        inputs |= {name: x.repeat(len(rows)) for name, x in asked.items()}
        if explore:
            inputs["noise"] = random.random((len(rows), about.noise_size), np.float32)
        outputs = policy.run("sample" if explore else "serving_default", inputs)
        actions = task.action_vector([outputs[field.name] for field in task.action.fields])
        chosen[step[step >= 0]] = actions.reshape(len(step), draws, -1)[step >= 0]
        state = np.array(outputs["next_state"], np.float32)
        state[:, : task.action_size] = log.actions[rows]
    return chosen


def of_rule(rule: Any, log: Log, seed: int) -> np.ndarray:
    """Its actions may lie outside the log's space, which is often only the range of those taken."""
    task, controller = log.task, Controller(rule, log.task)

    def once() -> np.ndarray:
        actions, state = [], None
        for row, t in enumerate(log.t.tolist()):
            obs = task.obs.observation([leaf[row] for leaf in log.obs])
            leaves, state = controller.wanted(obs, state if t else None)
            actions.append(leaves)
        return task.action_vector([np.array(leaf) for leaf in zip(*actions, strict=True)])

    with Stream(seed, 0):
        draws = [once(), once()]
        is_random = not np.array_equal(draws[0], draws[1])
        draws = draws + [once() for _ in range(_draws(log) - 2)] if is_random else draws[:1]
    if not np.isfinite(chosen := np.stack(draws, 1)).all():
        raise DataError("The controller gave an action that is not a finite number.")
    return chosen


def _draws(log: Log) -> int:
    return int(np.clip(10**6 // log.size, 2, 64))

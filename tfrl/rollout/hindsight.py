"""Hindsight replay (Andrychowicz et al. 2017): goals become ones that their episodes reached.

A window keeps one goal throughout that episode, so a memory's burn-in reads the new goal too.
"""

from collections.abc import Callable

import numpy as np

from tfrl.configs.off_policy import ReplaySettings
from tfrl.envs.goals import ACHIEVED, DESIRED, Goals
from tfrl.replay.buffer import Replay, ReplayBatch
from tfrl.rollout.shaping import clipped
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task

_SHARE = 0.8  # Of the windows.


class Hindsight:
    def __init__(self, config: ReplaySettings, task: Task, goals: Goals) -> None:
        self._config, self._goals = config, goals
        paths = [field.path for field in task.obs.fields]
        self._achieved, self._desired = paths.index((ACHIEVED,)), paths.index((DESIRED,))

    def relabelled(self, batch: ReplayBatch, replay: Replay) -> ReplayBatch:
        rows, config, random = batch.windows, self._config, replay.random
        columns = np.arange(rows.width)
        # Each window's goal is reached after one of the steps that are learned from.
        step = config.burn_in_rows + random.integers(config.sequence_length, size=rows.width)
        goal = replay.later_obs(self._achieved, batch.keys[0], batch.keys[1] + step)
        episodes = rows.is_first.cumsum(0)
        is_chosen = (random.random(rows.width) < _SHARE) & rows.mask[step, columns]
        changes = (episodes == episodes[step, columns]) & is_chosen
        new = self._with_goals(rows, changes, np.broadcast_to(goal, rows.obs[self._desired].shape))
        return batch._replace(
            windows=self._with_ends(new, rows, changes), generator=replay.get_generator()
        )

    def for_statistics(self, rows: Fragment) -> Fragment:
        """With every other goal reached. Real ones may all be the same, and may never pay."""
        changes = np.zeros_like(rows.mask)
        changes[::2] = True
        return self._with_goals(rows, changes, rows.obs[self._achieved])

    def _with_goals(self, rows: Fragment, changes: np.ndarray, goals: np.ndarray) -> Fragment:
        obs, rewards, pays = list(rows.obs), rows.reward.copy(), changes & ~rows.is_first
        obs[self._desired] = obs[self._desired].copy()
        obs[self._desired][changes] = goals[changes]
        reached, old = obs[self._achieved][pays], rows.obs[self._desired][pays]
        # What a step paid apart from its goal, such as a penalty, stays.
        rewards[pays] -= self._goals.rewards(reached, old)
        rewards[pays] += self._goals.rewards(reached, goals[pays])
        new = rows._replace(obs=tuple(obs), reward=rewards)
        if not self._config.shapes_rewards:
            return new
        before, after = (clipped(x, self._config.clip_rewards) for x in (rows.reward, rewards))
        return new.with_learned_reward(rows.learned_reward + after - before)

    def _with_ends(self, new: Fragment, old: Fragment, changes: np.ndarray) -> Fragment:
        """An episode ends where it would have with the new goal, and is cut off where it ended
        only for the old one."""
        judged, terminated = changes & ~new.is_first, new.terminated.copy()

        def of(rows: Fragment, method: Callable[..., np.ndarray], which: np.ndarray) -> np.ndarray:
            return method(rows.obs[self._achieved][which], rows.obs[self._desired][which])

        if self._goals.has_ends:
            had, has = terminated.copy(), np.zeros_like(terminated)
            had[judged & had] = ~of(old, self._goals.ends, judged & had)  # For another cause.
            has[judged] = of(new, self._goals.ends, judged)
            terminated = had | has
        elif (ended := judged & terminated).any():
            is_reached = self._goals.is_reached
            terminated[ended] = of(new, is_reached, ended) | ~of(old, is_reached, ended)
        is_over = changes & (np.cumsum(terminated & changes, 0) > 0)
        is_last = new.is_last | is_over
        return new._replace(terminated=terminated, is_last=is_last, mask=~is_last)

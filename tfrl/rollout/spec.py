"""All that a worker is told."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tfrl.envs.making import EnvContext, EnvMaker


@dataclasses.dataclass(frozen=True, kw_only=True)
class WorkerSpec:
    make_actor: Callable[[], Any]
    # From the worker's actor to a function of (fragment, timesteps) that runs on each sample, and
    # the weights that the driver must keep current for it.
    make_job: Callable[[Any], tuple[Callable[..., Any], Mapping]] | None
    epsilon_at: Callable[[int, int], float]  # Of the timesteps and the worker's index.
    env: EnvMaker
    env_config: Mapping[str, Any]
    imports: Sequence[str]
    ignore_keys: Sequence[Any]
    info_metrics: Sequence[str]
    seed: int
    num_workers: int
    num_envs: int
    num_env_processes: int
    timeouts_s: tuple[float, float]  # Of those processes: for a call, and for their start.
    fragment_length: int
    stagger: bool
    hold_noise: bool
    clip_rewards: bool | float
    exploration_bonus: Any  # A schedule.
    exact_resume: bool
    compile: bool
    xla: bool
    first_replacement: int  # Launches from this one on take the place of a worker that failed.

    def context(self, worker: int, index: int, launch: int) -> EnvContext:
        return EnvContext(
            self.env_config,
            worker,
            index,
            num_workers=self.num_workers,
            recreated_worker=launch >= self.first_replacement,
        )

    def first_seed(self, launch: int) -> int:
        """A worker's environment i is seeded with this plus i."""
        seed = int(np.random.default_rng([self.seed, 0]).integers(2**30))
        return seed + launch * self.num_envs % 2**30

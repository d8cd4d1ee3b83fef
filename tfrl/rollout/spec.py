"""What a worker is told, and what it answers."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from tfrl.configs.common import OnlineConfig
from tfrl.configs.resolve import ResolvedPolicy
from tfrl.envs.making import EnvContext, EnvMaker
from tfrl.specs.episode import EpisodeStats
from tfrl.specs.fragment import Fragment


class PolicySpec(NamedTuple):
    policy: ResolvedPolicy
    make_actor: Callable[[], Any]
    # From the worker's actor to a function of (fragment, timesteps) that runs on each piece, and
    # the weights that the driver must keep current for it.
    make_job: Callable[[Any], tuple[Callable[..., Any], Mapping]] | None
    width: int  # Of every piece, for what is compiled. With 0, a piece is all that there is.


@dataclasses.dataclass(frozen=True)
class WorkerSpec:
    config: OnlineConfig
    env: EnvMaker
    env_processes: int
    policies: tuple[PolicySpec, ...]
    first_launch: int  # Of this start or resume.

    def context(self, worker: int, index: int, launch: int) -> EnvContext:
        return EnvContext(
            self.config.env_config,
            worker,
            index,
            num_workers=self.config.num_workers,
            recreated_worker=launch >= self.first_launch + self.config.num_samplers,
        )

    def first_seed(self, launch: int) -> int:
        """A worker's environment i is seeded with this plus i."""
        seed = int(np.random.default_rng([self.config.seed or 0, 0]).integers(2**30))
        return seed + launch * self.config.envs_per_sampler % 2**30


class Weights(NamedTuple):
    vectors: dict[str, np.ndarray]  # By policy.
    versions: dict[str, int]  # Each learner's count of updates.
    opponent: np.ndarray | None = None  # In self-play, the past copy...
    match: int = 0  # ...and the number of the match against it.


class Piece(NamedTuple):
    """Columns of one policy, for its source."""

    policy: str
    fragment: Fragment
    origin: tuple[int, int]  # The worker's index, and a number that only a break makes skip.
    version: int  # Of the weights that acted.
    result: Any  # Of the worker's job, if it has one.


@dataclasses.dataclass
class Sample:
    """All that came of one call to a worker."""

    worker: int
    pieces: list[Piece] = dataclasses.field(default_factory=list)
    episodes: list[EpisodeStats] = dataclasses.field(default_factory=list)
    # Against a past copy: the match, and 1 for a win, 0.5 for a draw or 0 for a loss.
    outcomes: list[tuple[int, float]] = dataclasses.field(default_factory=list)
    steps: int = 0
    reward: float = 0.0
    env_seconds: float = 0.0
    act_seconds: float = 0.0  # All else that the worker did.
    generator: Any = None  # Its state afterwards, for a checkpoint.
    stages: list[int] = dataclasses.field(default_factory=list)  # See `HeldNoise`.

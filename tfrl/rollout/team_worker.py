"""Samples a game of several agents. The pool runs it as it runs a `Worker`."""

import contextlib
import dataclasses
import itertools
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl.base import random_state, registry
from tfrl.base.errors import DataError, WorkerError
from tfrl.envs.casting import Central
from tfrl.envs.games import Game, Turn, open_game
from tfrl.envs.isolated import Isolated
from tfrl.envs.making import close_env, make_env, require_distinct
from tfrl.envs.time_steps import InfoMetrics
from tfrl.ops.weights import WeightVector, named_variables
from tfrl.rollout.seats import Seats
from tfrl.rollout.shaping import Shaping
from tfrl.rollout.spec import WorkerSpec
from tfrl.rollout.worker import Sample
from tfrl.specs.episode import EpisodeStats
from tfrl.specs.fragment import Fragment, join
from tfrl.specs.roles import CENTRAL_KEY, MAX_UNNAMED, Role, role_of
from tfrl.specs.task import MASK_KEY, with_critics

_AGAINST_THE_PAST = 0.5  # The share of self-play's games. In the rest, both sides are the learner.


class Played(NamedTuple):
    """A team's `Sample.result`. Its `fragment` is a dict, by policy."""

    steps: int
    reward: float
    outcomes: list[float]  # Against the past copy: 1 for a win, 0.5 for a draw, 0 for a loss.


@dataclasses.dataclass
class _Table:
    """One environment, and its episode in flight."""

    game: Game
    own: Isolated  # The same game, with global generators of its own.
    seated: dict[Any, tuple[Role, Seats, int]] = dataclasses.field(default_factory=dict)
    waiting: list[Any] = dataclasses.field(default_factory=list)  # The agents that act next.
    parting: dict[Any, Any] = dataclasses.field(default_factory=dict)  # The critic's, as each left.
    length: int = 0
    is_over: bool = False
    opponent: Any = None  # The agent that the past copy plays.
    opponent_version: Any = None


class TeamWorker:
    def __init__(self, index: int, launch: int, spec: WorkerSpec) -> None:
        self.index, self.spec, self.calls, self._version = index, spec, 0, -1
        for module in spec.imports:
            registry.import_module(module)
        self.network = network = spec.make_actor()
        self._weights = WeightVector(named_variables(network))
        self._random = np.random.default_rng([spec.seed, 1, launch])
        self._metrics_from = InfoMetrics(spec.info_metrics)
        self._is_stepping = self._is_abandoned = False
        self._seats, self._shapings = {}, {}
        for role in network.roles:
            actor, count = network.policies[role.name], spec.num_envs * role.seats
            self._seats[role] = Seats(actor, count, spec, self._random)
            if spec.clip_rewards or spec.exploration_bonus:
                size = sum(field.size for field in actor.task.full.obs.fields)
                self._shapings[role] = Shaping(dataclasses.replace(spec, num_envs=count), size)
        self._past = network.opponent and Seats(network.opponent, count, spec, self._random)
        self._opponent_version = 0
        with contextlib.ExitStack() as self._cleanup:
            self.envs = []
            for i in range(spec.num_envs):
                self.envs.append(make_env(spec.env, spec.context(index, i, launch), spec.seed))
                self._cleanup.callback(close_env, self.envs[-1])
            require_distinct(self.envs)
            self._tables = [_Table(game, Isolated(game)) for game in map(open_game, self.envs)]
            seed = spec.first_seed(launch)
            first = [table.own.reset(seed=seed + i)[0] for i, table in enumerate(self._tables)]
            is_central = CENTRAL_KEY in network.task.critic_spaces
            with self._tables[0].own.stream:
                game = self._tables[0].game
                self._central = Central(game, spec.ignore_keys) if is_central else None
            for i, turns in enumerate(first):
                self._begin(i, turns)
            self._cleanup = self._cleanup.pop_all()

    def sample(
        self,
        weights: np.ndarray | None,
        version: int,
        columns: int,
        timesteps: int,
        opponent_version: int,
    ) -> Sample:
        """Moves every environment on by one fragment's length, and gives the columns that fill."""
        began, self._opponent_version = time.perf_counter(), opponent_version
        if weights is not None:
            self._weights.write(weights)
            self._version = version
        self._episodes: list[EpisodeStats] = []
        self._outcomes: list[float] = []
        self._steps, self._reward, self._env_seconds = 0, 0.0, 0.0
        try:
            for _ in range(self.spec.fragment_length):
                for i, actions in enumerate(self._actions()):
                    self._step(i, actions)
        except DataError as error:
            raise DataError(f"{error} (worker {self.index})") from None
        fragments = {
            role.name: self._columns(role, timesteps)
            for role, seats in self._seats.items()
            if seats.filled
        }
        if self._past:
            self._past.filled.clear()  # Nothing is learned from its moves.
        return Sample(
            fragments,  # type: ignore[arg-type]
            self._episodes,
            (self.index, 0),
            self._version,
            Played(self._steps, self._reward, self._outcomes),
            self._env_seconds,
            time.perf_counter() - began - self._env_seconds,
            random_state.get_state(self._random),
            [],
        )

    def _actions(self) -> list[dict[Any, Any]]:
        """For each environment, from one call to each policy."""
        asked: dict[Seats, list[tuple[int, Any, int]]] = {}
        for i, table in enumerate(self._tables):
            for agent in table.waiting:
                _, seats, seat = table.seated[agent]
                asked.setdefault(seats, []).append((i, agent, seat))
        actions: list[dict[Any, Any]] = [{} for _ in self._tables]
        may_wait = not self._tables[0].game.takes_turns
        for seats, rows in asked.items():
            chosen = seats.act([seat for _, _, seat in rows], may_wait)
            for (i, agent, _), action in zip(rows, chosen, strict=True):
                actions[i][agent] = action
        return actions

    def _step(self, i: int, actions: dict[Any, Any]) -> None:
        """A reset takes a step's place, so agents that act together fill their columns together."""
        if self._is_abandoned:
            raise WorkerError("This worker is being stopped.")
        table, began = self._tables[i], time.perf_counter()
        self.calls, self._is_stepping = self.calls + 1, True
        outcome: Any = table.own.reset() if table.is_over else table.own.step(actions)
        self._is_stepping = False
        self._env_seconds += time.perf_counter() - began
        if table.is_over:
            self._begin(i, outcome[0])
            return
        turns, reward, table.is_over, _, info = outcome
        table.length += 1
        self._steps, self._reward = self._steps + 1, self._reward + reward
        self._record(i, turns)
        if table.is_over:
            self._finish(table, info)

    def _begin(self, i: int, turns: Sequence[Turn]) -> None:
        table = self._tables[i] = _Table(self._tables[i].game, self._tables[i].own)
        if self._past and self._random.random() < _AGAINST_THE_PAST:
            table.opponent = self.network.roles[0].agents[self._random.integers(2)]
            table.opponent_version = self._opponent_version
        self._record(i, turns)

    def _record(self, i: int, turns: Sequence[Turn]) -> None:
        table = self._tables[i]
        central = {}
        if self._central:
            with table.own.stream:  # `state` and `observe` may draw noise.
                central[CENTRAL_KEY] = self._central(table.game, turns)
        for agent in table.game.away:
            table.parting.setdefault(agent, central)
        for turn in sorted(turns, key=lambda turn: not turn.is_last):  # They free their seats.
            if turn.is_first:
                table.seated[turn.agent] = self._seat(i, turn.agent)
            role, seats, seat = (table.seated.pop if turn.is_last else table.seated.get)(turn.agent)  # type: ignore[misc]
            mask = turn.mask(seats.task.masked.sum()) if role.mask_in_info else None
            try:
                if turn.info.get(MASK_KEY) is not None and not seats.task.mask_fields:
                    raise DataError(
                        f"`info` has an {MASK_KEY!r}, which it lacked at first. Include it in "
                        "every `info`, from the reset on."
                    )
                obs = role.observation(turn.agent, turn.obs, mask)
                parting = table.parting.pop(turn.agent, central)
                seats.add(seat, turn, with_critics(obs, parting if turn.is_last else central))
            except DataError as error:
                raise DataError(f"For the agent {turn.agent!r}, {error}") from None
        table.waiting = [turn.agent for turn in turns if not turn.is_last]

    def _seat(self, i: int, agent: Any) -> tuple[Role, Seats, int]:
        table, role = self._tables[i], role_of(agent, self._seats)
        seats, first = (
            self._past if str(agent) == table.opponent else self._seats[role],
            i * role.seats,
        )
        if not role.patterns:
            return role, seats, first + role.agents.index(str(agent))
        taken = {seat for other, _, seat in table.seated.values() if other is role}
        if len(taken) == MAX_UNNAMED:
            raise DataError(
                f"The policy {role.name} has more than {MAX_UNNAMED} agents at once. For more, "
                "give the environment `possible_agents`."
            )
        return role, seats, next(x for x in itertools.count(first) if x not in taken)

    def _finish(self, table: _Table, info: Any) -> None:
        returns = info.returns
        total, metrics = sum(returns.values()), self._metrics_from(info)
        self._episodes.append(EpisodeStats(total, table.length, metrics, returns))
        if table.opponent is not None and table.opponent_version == self._opponent_version:
            lead = total - 2 * returns.get(table.opponent, 0.0)
            self._outcomes.append(0.5 + 0.5 * float(np.sign(lead)))

    def _columns(self, role: Role, timesteps: int) -> Fragment:
        seats = self._seats[role]
        filled, seats.filled = seats.filled, []
        if shaping := self._shapings.get(role):
            filled = [shaping(column, timesteps) for column in filled]
        fragment, first = join(filled), self.index * self.spec.num_envs * role.seats
        return fragment._replace(env_id=fragment.env_id + first)

    def set_generator(self, state: Any) -> None:
        random_state.set_state(self._random, state)

    def foreach_env(self, fn: Callable[[Any], Any]) -> list[Any]:
        results = []
        for table, env in zip(self._tables, self.envs, strict=True):
            with table.own.stream:
                results.append(fn(env))
        return results

    def lend_env(self, fn: Callable[[Any], Any]) -> Any:
        """Cuts the first environment's episode short, uncounted, so that `fn` can play in it."""
        table = self._tables[0]
        for _, seats, seat in map(table.seated.pop, table.waiting):
            seats.end(seat)
        self._record(0, [turn for turn in table.game.cut_short() if turn.agent in table.seated])
        result = fn(self.envs[0])
        # Or its episodes would follow `fn`'s seed.
        self._begin(0, table.own.reset(seed=int(self._random.integers(2**30)))[0])
        return result

    def progress(self) -> int | None:
        return self.calls if self._is_stepping else None

    def abandon(self) -> None:
        self._is_abandoned = True

    def close(self) -> None:
        self._cleanup.close()

"""Many games, stepped from Python. At a table, an agent goes by its policy and its seat."""

import dataclasses
import itertools
import json
import zlib
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl.base.errors import DataError
from tfrl.envs.casting import Central
from tfrl.envs.games import Turn, open_game
from tfrl.envs.isolated import Isolated
from tfrl.envs.processes import Process
from tfrl.envs.recorded import Rewindable, require_repeated
from tfrl.envs.time_steps import InfoMetrics, Stepped
from tfrl.specs.episode import EpisodeStats
from tfrl.specs.roles import CENTRAL_KEY, MAX_UNNAMED, Role, Team, role_of
from tfrl.specs.task import MASK_KEY, with_critics

Actions = Mapping[tuple[str, int], Any]  # By policy and seat.


class Row(NamedTuple):
    """A turn, as a policy's fragments hold it."""

    policy: str
    seat: int
    obs: list[np.ndarray]
    reward: float
    is_first: bool
    is_last: bool
    terminated: bool


class Move(NamedTuple):
    rows: list[Row]
    is_reset: bool = False
    reward: float = 0.0  # Of all agents.
    episode: EpisodeStats | None = None  # If this ended it.

    @property
    def waiting(self) -> list[Row]:
        """Those that act next."""
        return [row for row in self.rows if not row.is_last]


@dataclasses.dataclass
class Rules:
    """What all of a worker's tables share."""

    team: Team
    ignore_keys: Collection
    metrics_from: InfoMetrics
    is_recorded: bool
    central: Central | None = None  # The first table makes it.


class Table:
    """One game, and its episode in flight."""

    isolate: Callable[[Any], Any] = Isolated

    def __init__(self, env: Any, rules: Rules) -> None:
        self.game, self._rules = open_game(env), rules
        self.own = self.isolate(self.game)
        self._is_central = any(CENTRAL_KEY in task.critic_spaces for task in rules.team.values())

    def reset(self, **options: Any) -> Move:
        self._seated: dict[Any, tuple[Role, int]] = {}
        self._parting: dict[Any, Any] = {}  # What the critic saw as each agent left.
        self._length, self._is_over = 0, False
        return Move(self._rows(self.own.reset(**options)[0]), is_reset=True)

    def step(self, actions: Actions) -> Move:
        """A reset takes a step's place, so agents that act together fill their columns together."""
        if self._is_over:
            return self.reset()
        chosen = {self._waiting[place]: action for place, action in actions.items()}
        turns, reward, self._is_over, _, info = self.own.step(chosen)
        self._length += 1
        episode = None
        if self._is_over:
            total, metrics = sum(info.returns.values()), self._rules.metrics_from(info)
            episode = EpisodeStats(total, self._length, metrics, info.returns)
        return Move(self._rows(turns), False, reward, episode)

    def cut_short(self) -> Move:
        """The last rows of the agents that are not about to act."""
        turns = [x for x in self.game.cut_short() if x.agent not in self._waiting.values()]
        return Move(self._rows(turns))

    def _rows(self, turns: Sequence[Turn]) -> list[Row]:
        rules, central = self._rules, {}
        if self._is_central:
            with self.own.stream:  # `state` and `observe` may draw noise.
                rules.central = rules.central or Central(self.game, rules.ignore_keys)
                central[CENTRAL_KEY] = rules.central(self.game, turns)
        for agent in self.game.away:
            self._parting.setdefault(agent, central)
        rows, self._waiting = [], dict[tuple[str, int], Any]()
        for turn in sorted(turns, key=lambda turn: not turn.is_last):  # They free their seats.
            if turn.is_first:
                self._seated[turn.agent] = self._seat(turn.agent)
            role, seat = self._seated.pop(turn.agent) if turn.is_last else self._seated[turn.agent]
            parting = self._parting.pop(turn.agent, central)
            try:
                obs = self._read(turn, role, parting if turn.is_last else central)
            except DataError as error:
                raise DataError(f"For the agent {turn.agent!r}, {error}") from None
            flags = turn.is_first, turn.is_last, turn.terminated
            rows.append(Row(role.name, seat, obs, turn.reward, *flags))
            if not turn.is_last:
                self._waiting[role.name, seat] = turn.agent
        return rows

    def _read(self, turn: Turn, role: Role, central: Mapping[str, Any]) -> list[np.ndarray]:
        """Copies, since the game may reuse its arrays."""
        task = self._rules.team[role].full
        if turn.info.get(MASK_KEY) is not None and not task.mask_fields:
            raise DataError(
                f"`info` has an {MASK_KEY!r}, which it lacked at first. Include it in every "
                "`info`, from the reset on."
            )
        mask = turn.mask(task.masked.sum()) if role.mask_in_info else None
        obs = with_critics(role.observation(turn.agent, turn.obs, mask), central)
        leaves = [np.array(leaf) for leaf in task.obs.flatten(obs)]
        if turn.is_last:  # The others are checked together, as they are acted on.
            task.check([leaf[None] for leaf in leaves], np.zeros(1, bool))
        return leaves

    def _seat(self, agent: Any) -> tuple[Role, int]:
        role = role_of(agent, self._rules.team)
        if not role.patterns:
            return role, role.agents.index(str(agent))
        taken = {seat for other, seat in self._seated.values() if other is role}
        if len(taken) == MAX_UNNAMED:
            raise DataError(
                f"The policy {role.name} has more than {MAX_UNNAMED} agents at once. For more, "
                "give the environment `possible_agents`."
            )
        return role, next(x for x in itertools.count() if x not in taken)


class RecordedTable(Table):
    """Keeps what it takes to play its episode again, as a `RecordedBatch` does."""

    isolate = Rewindable

    def reset(self, **options: Any) -> Move:
        self.record: dict[str, Any] = {"was_seeded": bool(options), "actions": [], "sum": 0}
        return self._summed(super().reset(**options))

    def step(self, actions: Actions) -> Move:
        if self._is_over:
            return self.reset()
        layouts = {role.name: task.action for role, task in self._rules.team.items()}
        self.record["actions"].append(
            [
                [name, seat, [leaf.tolist() for leaf in layouts[name].flatten(action)]]
                for (name, seat), action in actions.items()
            ]
        )
        return self._summed(super().step(actions))

    def replay(self, saved: Mapping[str, Any], seed: int) -> Move:
        layouts = {role.name: task.action for role, task in self._rules.team.items()}
        # Seeded as it first was, in case the game keeps something from that reset.
        for options in [{"seed": seed}, *[{}] * (not saved["was_seeded"])]:
            self.own.rewind_to = saved["before"]
            move = self.reset(**options)
        for step in saved["actions"]:
            actions = {}
            for name, seat, values in step:
                fields = zip(layouts[name].fields, values, strict=True)
                leaves = [np.array([x], field.dtype) for field, x in fields]
                actions[name, seat] = layouts[name].members(leaves)[0]
            move = self.step(actions)
        return move

    def _summed(self, move: Move) -> Move:
        for row in move.rows:
            for part in (*row.obs, np.array([row.seat, *row[3:]], float)):
                self.record["sum"] = zlib.crc32(part.tobytes(), self.record["sum"])
        return move


class Tables:
    """Some of the games, in whichever process holds them. It calls `report` before each."""

    def __init__(self, envs: Sequence[Any], report: Callable[[], None]) -> None:
        self._envs, self._report = envs, report
        self.tables: list[Any] = []

    def begin(self, rules: Rules, seed: int) -> list[Move]:
        kind = RecordedTable if rules.is_recorded else Table
        self.tables = [kind(env, rules) for env in self._envs]
        return [self._at(i).reset(seed=seed + i) for i in range(len(self.tables))]

    def step(self, actions: Mapping[int, Actions]) -> dict[int, Move]:
        return {i: self._at(i).step(each) for i, each in actions.items()}

    def foreach(self, fn: Callable[[Any], Any]) -> list[Any]:
        results = []
        for i, env in enumerate(self._envs):
            with self._at(i).own.stream:
                results.append(fn(env))
        return results

    def _at(self, index: int) -> Table:
        self._report()
        return self.tables[index]


class GameBatch(Stepped):
    """The first games are this process's own, and it steps them while the others work."""

    def __init__(
        self, envs: Sequence[Any], processes: Sequence[Process], rules: Rules, seed: int
    ) -> None:
        self.rules, self._seed, self._processes = rules, seed, processes
        self._own = Tables(envs, self._report)
        self._starts = np.cumsum([0, len(envs), *(x.size for x in processes)]).tolist()
        self.moves = self._own.begin(rules, seed)  # Each game's newest.
        for process, start in zip(processes, self._starts[1:], strict=False):
            process.send("begin", rules, seed + start)
        self.moves += [move for process in processes for move in process.receive()]
        self.size, self.takes_turns = len(self.moves), self._own.tables[0].game.takes_turns

    def step(self, actions: Mapping[int, Actions]) -> None:
        own, *others = (
            {i - start: each for i, each in actions.items() if start <= i < stop}
            for start, stop in itertools.pairwise(self._starts)
        )
        for process, share in zip(self._processes, others, strict=True):
            process.send("step", share)
        self.stepping = True
        answers = [self._own.step(own), *(process.receive() for process in self._processes)]
        self.stepping = False
        for start, moves in zip(self._starts, answers, strict=False):
            for i, move in moves.items():
                self.moves[start + i] = move

    def foreach(self, fn: Callable[[Any], Any]) -> list[Any]:
        return self._own.foreach(fn) + [x for each in self._processes for x in each.foreach(fn)]

    def cut_first(self) -> Move:
        return self._own.tables[0].cut_short()

    def restart_first(self, seed: int) -> None:
        self.moves[0] = self._own.tables[0].reset(seed=seed)

    def snapshot(self) -> dict[str, np.ndarray]:
        tables = self._own.tables
        saved = [x.record | {"before": x.own.before, "now": x.own.states()} for x in tables]
        return {"seed": np.array(self._seed), "games": np.array(json.dumps(saved).encode())}

    def restore(self, saved: Mapping[str, np.ndarray]) -> None:
        """Plays a snapshot's episodes again, and raises unless every row comes out the same."""
        pairs = list(zip(self._own.tables, json.loads(saved["games"].item()), strict=True))
        self._seed, self.rules.central = int(saved["seed"]), None
        for i, (table, record) in enumerate(pairs):
            self.moves[i] = table.replay(record, self._seed + i)
            require_repeated(table.record["sum"] == record["sum"], i, len(record["actions"]))
        for table, record in pairs:
            table.own.set_states(record["now"])

    def _report(self) -> None:
        self.calls += 1
        self.check_wanted()

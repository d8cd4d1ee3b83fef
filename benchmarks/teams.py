"""Several agents: `python -m benchmarks.teams [TASK ...]`. PPO's defaults.

Runs are kept in `--dir`, so the same command goes on where it was stopped.
"""

import collections
import functools
import importlib
import statistics
from typing import NamedTuple

import numpy as np
from pettingzoo.utils import BaseParallelWrapper

import tfrl
from benchmarks import suite

GAMES = 500  # Against each opponent, on each side.


class Muted(BaseParallelWrapper):
    def step(self, actions):
        return self.env.step(actions | {"speaker_0": 0})


class Task(NamedTuple):
    env: str
    steps: int
    settings: dict = {}  # noqa: RUF012
    enough: float | None = None  # A training return, summed over agents, that ends the run early.
    line: int = 0  # How many in a row win a board game.
    has_peer: bool = False


TALK, SELF = "mpe2.simple_speaker_listener_v4", {"self_play": True}
TASKS = {
    "spread": Task("mpe2.simple_spread_v4", 2 * 10**6, enough=3 * -14),
    "speaker": Task(TALK, 2 * 10**6, enough=2 * -9),
    "speaker-muted": Task(TALK, 300_000, {"wrappers": ["benchmarks.teams:Muted"]}),
    "tic-tac-toe": Task("pettingzoo.classic.tictactoe_v3", 10**6, SELF, line=3),
    "connect-four": Task("pettingzoo.classic.connect_four_v3", 3 * 10**6, SELF, line=4),
}


@functools.cache
def lines(height, width, count):
    """For each cell, the others of every line through it."""
    found = collections.defaultdict(list)
    for row, column in np.ndindex(height, width):
        for down, across in (0, 1), (1, 0), (1, 1), (1, -1):
            cells = [(row + down * i, column + across * i) for i in range(count)]
            if all(0 <= y < height and 0 <= x < width for y, x in cells):
                flat = [y * width + x for y, x in cells]
                for cell in flat:
                    found[cell].append([other for other in flat if other != cell])
    return found


@functools.lru_cache(10**5)
def move_values(board, shape, count, depth):
    """1, 0 or -1 for each legal move, looking `depth` moves ahead. The mover's pieces are 1."""
    free = [cell for cell, piece in enumerate(board) if not piece]
    # In Connect Four a move is a column, and its lowest free cell is the last.
    moves = {cell % shape[1] if count == 4 else cell: cell for cell in free}
    values = {}
    for move, cell in moves.items():
        wins = any(all(board[x] == 1 for x in line) for line in lines(*shape, count)[cell])
        values[move] = int(wins and depth > 0)
        if depth > 1 and not wins:
            after = tuple(-1 if i == cell else -piece for i, piece in enumerate(board))
            values[move] = -max(move_values(after, shape, count, depth - 1).values(), default=0)
    return values


def match(run, task, depth):
    """Wins, draws and losses of the greedy policy. Its opponent breaks ties at random."""
    env, random = importlib.import_module(task.env).env(), np.random.default_rng(0)
    outcomes = collections.Counter()
    for side in env.possible_agents:
        policy = tfrl.load_policy(run, agent=side)
        for _ in range(GAMES):
            env.reset()
            state = None
            for agent in env.agent_iter():
                obs, reward, terminated, truncated, _ = env.last()
                if terminated or truncated:
                    action = None
                    outcomes[reward] += agent == side
                elif agent == side:
                    action, state = policy.act(obs, state, explore=False)
                else:
                    board = obs["observation"] @ [1, -1]
                    values = move_values(
                        tuple(board.ravel().tolist()), board.shape, task.line, depth
                    )
                    action = random.choice([x for x in values if values[x] == max(values.values())])
                env.step(action)
    return [outcomes[1], outcomes[0], outcomes[-1]]


def train(task, seed, run):
    config = tfrl.PPOConfig(env=task.env, seed=seed, **task.settings)
    result = suite.timed_run(config, run, stop_steps=task.steps, stop_return=task.enough)
    if task.line:
        depths = {"random": 0, "searching": 9 if task.line == 3 else 2}
        return result | {"final": 0} | {k: match(run, task, x) for k, x in depths.items()}
    scores = tfrl.evaluate(run, 300, seed=suite.EVALUATION_SEED, explore=False)
    each = [x for key, x in scores.items() if key.startswith("agent_reward_mean/")]
    return result | {"final": statistics.fmean(each)}


def table(directory):
    print("| Task | Steps | Each agent's return, or wins-draws-losses against random and search |")
    print("| --- " * 3 + "|")
    for name, task in TASKS.items():
        if runs := suite.results(directory, "tfrl", name):
            steps = [f"{run['curve'][-1][0] / 1e6:.2g}M" for run in runs]
            scores = [
                " and ".join("-".join(map(str, run[k])) for k in ("random", "searching"))
                if task.line
                else suite.shown(run["final"])
                for run in runs
            ]
            print(f"| {name} | {', '.join(steps)} | {', '.join(scores)} |")


if __name__ == "__main__":
    suite.main(__doc__, TASKS, train, table)

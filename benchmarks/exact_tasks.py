"""Small tasks in which any policy's value can be worked out, and logs of them."""

import itertools
from typing import NamedTuple

import numpy as np
from gymnasium import spaces

import tfrl


class Case(NamedTuple):
    data: tfrl.Episodes
    rule: object
    truth: float  # The rule's value.
    logged: float  # The logger's.
    is_covered: bool = True  # Whether the logger tries every action everywhere.


def draw(random, probs):
    """One choice for each row of probabilities."""
    return (random.random((len(probs), 1)) > probs.cumsum(1)).sum(1).clip(0, probs.shape[1] - 1)


class Table(NamedTuple):
    first: np.ndarray  # [S]
    moves: np.ndarray  # [S, A, S]. What a row lacks of 1 is the chance that the episode ends.
    pays: np.ndarray  # [S, A]
    shows: np.ndarray  # [S, ...]: the observation, which several states may share.
    horizon: int
    noise: float = 0.5

    def value(self, policy):
        """`policy` is `[S, A]`."""
        values = np.zeros(len(self.first))
        for _ in range(self.horizon):
            values = (policy * (self.pays + self.moves @ values)).sum(1)
        return float(self.first @ values)

    def best(self):
        values = np.zeros(len(self.first))
        for _ in range(self.horizon):
            values = (q := self.pays + self.moves @ values).max(1)
        return np.eye(q.shape[1])[q.argmax(1)]

    def log(self, policy, episodes, random, has_probs=False, **spaces):
        ids, rows = np.arange(episodes), []
        states = random.choice(len(self.first), episodes, p=self.first)
        for t in range(self.horizon):
            actions = draw(random, policy[states])
            after = draw(random, np.pad(self.moves[states, actions], [(0, 0), (0, 1)]))
            paid = self.pay(states, actions, after, random)
            ends = after == len(self.first)
            is_cut = ~ends & (t == self.horizon - 1)
            rows.append(
                (ids, self.shows[states], actions, paid, ends, is_cut, policy[states, actions])
            )
            ids, states = ids[~ends], after[~ends]
        ids, *columns = map(np.concatenate, zip(*rows, strict=True))
        *columns, probs = (x[np.argsort(ids, stable=True)] for x in columns)
        probs = probs if has_probs else None
        return tfrl.Episodes.from_arrays(*columns, action_probs=probs, **spaces)

    def pay(self, states, actions, after, random):
        return self.pays[states, actions] + self.noise * random.normal(size=len(states))


def random_table(random, states, actions, horizon, survives=1.0):
    moves = survives * random.dirichlet(np.full(states, 0.2), (states, actions))
    pays = random.normal(size=(states, 1)) + 0.5 * random.normal(size=(states, actions))
    return Table(np.full(states, 1 / states), moves, pays, np.arange(states), horizon)


def looking_up(task, policy):
    """A rule that plays a deterministic `[S, A]` policy by what it is shown."""
    table = {np.float32(x).tobytes(): a for x, a in zip(task.shows, policy.argmax(1), strict=True)}
    return lambda obs: int(table[np.float32(obs).tobytes()])


def case(task, logger, policy, episodes, random, rule=None, has_probs=None):
    has_probs = random.random() < 0.5 if has_probs is None else has_probs
    data = task.log(logger, episodes, random, has_probs)
    rule = rule or looking_up(task, policy)
    return Case(data, rule, task.value(policy), task.value(logger), bool(logger.all()))


def some_policy(task, random):
    """The best one in half of the cases, and otherwise one that is partly or wholly random."""
    states, actions = task.pays.shape
    keeps = random.random((states, 1)) < random.choice([1, 1, 0.5, 0])
    return np.where(keeps, task.best(), np.eye(actions)[random.integers(actions, size=states)])


def some_logger(task, random):
    states, actions = task.pays.shape
    return 0.5 / actions + 0.5 * random.dirichlet(np.ones(actions), states)


def table(random):
    """A random table, whose episodes may end early."""
    horizon, survives = [(1, 1), (3, 1), (10, 1), (30, 1), (40, 0.9)][random.integers(5)]
    task = random_table(random, random.integers(4, 20), random.integers(2, 5), horizon, survives)
    episodes = int(random.choice([3000, 10_000]) / min(horizon, 12))
    return case(task, some_logger(task, random), some_policy(task, random), episodes, random)


def depot(random):
    """Orders 0 to 3 of a good, of which at most 10 fit. The logger tops it up, or errs."""
    demand, stocks = np.array([0.15, 0.3, 0.3, 0.15, 0.1]), np.arange(11)
    moves, pays = np.zeros((11, 4, 11)), np.zeros((11, 4))
    for stock, order, wanted in itertools.product(stocks, range(4), range(5)):
        sold = min(held := min(stock + order, 10), wanted)
        moves[stock, order, held - sold] += demand[wanted]
        pays[stock, order] += demand[wanted] * (3 * sold - order - 0.3 * (held - sold))
    task = Table(np.full(11, 1 / 11), moves, pays, np.float32(stocks[:, None]), 25, 2.0)
    logger, policy = (
        np.eye(4)[np.clip(level - stocks, 0, 3)]
        for level in (random.choice([1, 2, 7, 9]), random.integers(2, 7))
    )
    return case(task, 0.7 * logger + 0.3 / 4, policy, random.choice([150, 500]), random)


def aliased(random):
    """Half of the states look like the others, and both policies go by looks."""
    states, actions = 2 * random.integers(3, 6), random.integers(2, 4)
    task = random_table(random, states, actions, 8)
    task = task._replace(shows=task.shows // 2)
    logger, policy = (f(task, random)[::2].repeat(2, 0) for f in (some_logger, some_policy))
    return case(task, logger, policy, 1500, random)


def cue_table(length):
    """A cue is shown at the first step. At each of the last three, the action that it names pays 1.
    A state is a step and a cue."""
    t, cue = np.divmod(np.arange(2 * length), 2)
    moves = np.eye(2 * length, k=2)[:, None].repeat(2, 1)
    pays = (t >= length - 3)[:, None] * np.eye(2)[cue]
    shows = np.float32([(t == 0) * (2 * cue - 1), t >= length - 3]).T
    return Table((t == 0) / 2, moves, pays, shows, length, 0.3), cue


def cued(random):
    """The logger may remember the cue, which confounds what an estimator without a memory sees."""
    task, cue = cue_table(random.choice([6, 12, 24]))
    skill, kind = random.choice([0.5, 0.75]), random.integers(4)
    logger = np.where(np.eye(2)[cue], skill, 1 - skill)

    class Rule:
        cue = 0

        def __call__(self, obs):
            self.cue = self.cue or obs[0]
            return int([self.cue > 0, self.cue > 0, self.cue < 0, 0][kind])

    return case(task, logger, np.eye(2)[[cue, cue, 1 - cue, 0 * cue][kind]], 600, random, Rule)


def steering(random):
    """A linear system with a quadratic cost. The logger adds noise to a linear rule."""
    horizon, episodes, spread = 15, random.choice([300, 800]), 0.6
    logged_gain, gain = random.uniform(0.2, 0.7), random.uniform(0.1, 0.9)

    def value(gain, spread):
        total, variance = 0.0, 1.0
        for _ in range(horizon):
            total -= variance + 0.3 * (gain**2 * variance + spread**2)
            variance = (0.9 - gain) ** 2 * variance + spread**2 + 0.09
        return total

    x, rows = random.normal(size=(episodes, 1)), []
    for _ in range(horizon):
        u = -logged_gain * x + spread * random.normal(size=x.shape)
        rows.append((x, u, -(x**2 + 0.3 * u**2)))
        x = 0.9 * x + u + 0.3 * random.normal(size=x.shape)
    obs, actions, rewards = (np.hstack(x).reshape(-1, 1) for x in zip(*rows, strict=True))
    data = tfrl.Episodes.from_arrays(obs, actions, rewards[:, 0], episode_length=horizon)
    return Case(data, lambda obs: -gain * obs, value(gain, 0), value(logged_gain, spread))


def holed(random):
    """In some states the logger never takes the policy's action, which there is far worse or far
    better than it looks elsewhere."""
    task = random_table(random, 10, 3, 10)
    policy = some_policy(task, random)
    hole = policy * (np.arange(10) < random.integers(1, 5))[:, None]
    logger = some_logger(task, random) * (1 - hole)
    task = task._replace(pays=task.pays + random.choice([-4, 1]) * hole)
    return case(task, logger / logger.sum(1, keepdims=True), policy, 600, random)


KINDS = table, depot, aliased, cued, steering, table, holed, table, cued, depot


def numbered(seed):
    kind = KINDS[seed % len(KINDS)]
    return kind.__name__, kind(np.random.default_rng(seed))


class Sepsis(Table):
    """ICU-Sepsis (Choudhary et al. 2024), which pays 1 for a patient's survival."""

    @classmethod
    def load(cls, path):
        """The task, and the clinicians' policy."""
        with np.load(path) as file:
            moves, first, clinicians = (file[x][:713] for x in ("tx_mat", "d_0", "expert_policy"))
        return cls(first, moves[..., :713], moves[..., 714], np.arange(713), 500), clinicians

    def pay(self, states, actions, after, random):
        ends = 1 - self.moves[states, actions].sum(1)
        survives = random.random(len(states)) * ends < self.pays[states, actions]
        return np.float32(survives & (after == len(self.first)))

    def log(self, policy, episodes, random):
        known = {"observation_space": spaces.Discrete(713), "action_space": spaces.Discrete(25)}
        return super().log(policy, episodes, random, **known)

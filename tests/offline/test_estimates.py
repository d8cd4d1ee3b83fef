import dataclasses
import json

import numpy as np
import pytest
from gymnasium import spaces

import tfrl
from benchmarks import exact_tasks
from examples import depot
from tests.helpers import cli, shake
from tests.offline.tasks import Match, always_right, log_of, random_log
from tfrl.datasets import prints
from tfrl.datasets.sampling import Steps
from tfrl.estimation import replaying, simulation, support
from tfrl.estimation.log import Log
from tfrl.estimation.weighting import Weighting
from tfrl.specs.task import Task


def steps_of(data):
    return Steps(data, Task(data.observation_space, data.action_space))


def whole(data):
    return Log(steps_of(data), np.arange(len(data.ends)))


def confounded(size, shares, worth, harm):
    """The log does not show whether times were good. `shares` take 1 in good and in bad ones."""
    random = np.random.default_rng(0)
    is_good = random.random(size) < 0.5
    actions = random.random(size) < (share := np.where(is_good, *shares))
    rewards = worth * is_good - harm * actions
    columns = np.zeros((size, 1)), actions.astype(int), rewards, np.ones(size, bool)
    return tfrl.Episodes.from_arrays(*columns, action_probs=np.where(actions, share, 1 - share))


def holds(result, truth):
    return result["low"] <= truth <= result["high"]


def test_the_weighted_estimators_match_sums_by_hand():
    """The policy always takes 1. The weights are (2), (4, 0) and (2, 8), and the first keeps 2."""
    log = whole(
        tfrl.Episodes.from_arrays(
            np.zeros((5, 1)),
            [1, 1, 0, 1, 1],
            [1, 2, 3, 4, 5],
            episode_ids=[0, 1, 1, 2, 2],
            action_probs=[0.5, 0.25, 0.5, 0.5, 0.25],
        )
    )
    by, once = Weighting(log, np.ones((5, 1, 1))), np.ones(3)
    assert by.importance_sampling(once) == pytest.approx((2 + 8 + 8) / 8 + 40 / 10)
    assert by.importance_sampling(np.array([0, 0, 3])) == pytest.approx(9)
    assert by.effective_episodes == pytest.approx(10**2 / (2**2 + 8**2))
    q, value = np.array([1.0, 5, 0, 7, 4]), np.array([1.0, 5, 6, 7, 4])
    errors = (4 * (2 + 6 - 5) + 2 * (4 + 4 - 7)) / 8 + 8 * (5 - 4) / 10
    assert by.doubly_robust(once, q, value) == pytest.approx(13 / 3 + errors)


@pytest.mark.parametrize("seed", range(20))
def test_streams_hold_every_row_once_and_start_with_episodes(seed):
    random = np.random.default_rng(seed)
    log = whole(random_log(spaces.Discrete(2), random.integers(1, 30, random.integers(1, 20))))
    grid = log.streams(most := random.integers(1, 9))
    assert grid.shape[1] <= most
    assert not log.t[grid[0]].any()
    np.testing.assert_array_equal(grid.T[grid.T >= 0], np.arange(log.size))


@pytest.mark.parametrize("seed", range(20))
def test_a_gap_is_told_from_actions_that_are_only_rare(seed):
    random = np.random.default_rng(seed)
    agrees = random.random(20_000) < random.choice([0.01, 0.1, 1])
    assert support._gap(agrees) == 0
    agrees[:5000], agrees[random.integers(100)] = False, True
    assert 5000 <= support._gap(agrees) < 6000


def test_choices_that_never_came_together_are_a_gap():
    actions = np.array([(0, 0), (1, 0), (0, 1)] * 200)
    log = whole(
        tfrl.Episodes.from_arrays(np.zeros((600, 1)), actions, np.zeros(600), episode_length=1)
    )
    chosen = np.float32(np.arange(600) < 100)[:, None, None].repeat(2, 2)
    usual = np.log(np.where(chosen[:, 0], 1 / 3, 2 / 3))
    assert support.unsupported(support.Bins(log, chosen), usual)[:100].all()


def test_a_log_is_known_again_in_part_and_a_like_one_is_not():
    def sample(seed, horizon, count=3000):
        task = exact_tasks.random_table(np.random.default_rng(0), 3, 2, horizon)
        return task._replace(noise=0).log(np.full((3, 2), 0.5), count, np.random.default_rng(seed))

    for horizon in 2, 40:  # Short episodes repeat by chance.
        data = sample(1, horizon)
        known = json.loads(json.dumps(prints.added([], steps_of(data))))
        columns = data.observations, data.actions, data.rewards
        part = tfrl.Episodes.from_arrays(
            *(x[: 500 * horizon] for x in columns), episode_length=2 * horizon
        )
        assert prints.is_among(known, steps_of(part))
        assert not prints.is_among(known, steps_of(sample(2, horizon)))


def test_a_memory_is_replayed_with_the_logged_actions_and_rewards():
    data = random_log(spaces.Box(-1, 1, (2,)))
    model = tfrl.GRUConfig(units=8, use_prev_reward=True)
    with tfrl.BCConfig(data=data, model=model, seed=0, xla=False).build() as algo:
        shake(algo, 0.1)
    chosen, state = replaying.of_policy(algo.policy, log := whole(data), 0, None).chosen, None
    for row, t in enumerate(log.t):
        past = {"reward": data.rewards[row - 1], "prev_action": data.actions[row - 1]}
        action, state = algo.policy.act(data.observations[row], state if t else None, **past)
        np.testing.assert_allclose(chosen[row, 0], action, atol=1e-5)
    sampled = replaying.of_policy(algo.policy, log, 0, True).chosen
    assert sampled.std(1).min() > 0.1


def test_a_rule_is_given_text_as_the_log_had_it():
    obs = {"sky": ["rain", "sun"] * 3, "heat": np.arange(6.0)}
    log = whole(tfrl.Episodes.from_arrays(obs, ["go", "stay"] * 3, np.zeros(6), episode_length=2))
    chosen, _ = replaying.of_rule(lambda obs: "stay" if obs["sky"] == "rain" else "go", log, 0)
    assert chosen.ravel().tolist() == [1, 0] * 3
    for rule in (
        (lambda x: x["sky"] in {"rain"}),
        (lambda x: x["sky"] == 0),
        (lambda x: [1, 0][x["sky"]]),
    ):
        np.testing.assert_array_equal(replaying.of_rule(rule, log, 0).chosen, chosen)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"data": "log.csv", "episodes": 5}, "`episodes` is for playing"),
        ({"data": "log.csv", "baseline": always_right}, "`baseline` is for playing"),
        ({"data": "log.csv", "out": "a.txt"}, "`out` is a.txt"),
        ({"data": "log.csv", "explore": True}, "not for a controller"),
        ({"env": Match, "out": "a.png"}, "`out` is for judging"),
        ({"env": Match, "episode_length": 5}, "`episode_length` is for judging"),
        ({"env": Match, "episode_lenght": 5}, "episode_length"),
    ],
)
def test_an_option_of_the_other_way_to_score_is_refused(options, words):
    with pytest.raises(tfrl.ConfigError, match=words):
        tfrl.evaluate(always_right, **options)


def test_a_log_of_too_few_episodes_is_refused():
    with pytest.raises(tfrl.DataError, match="2 finished episodes"):
        tfrl.evaluate(always_right, data=random_log(spaces.Discrete(2), (50, 50)))


def test_a_baseline_plays_the_same_episodes():
    def slips(obs):
        return int(obs[0] > 0.5)

    options = {"env": Match, "env_config": {"scale": 2}}
    same = tfrl.evaluate(slips, 20, baseline=slips, **options)
    assert same["episode_reward_std"] > 0
    assert same["difference"] == same["difference_low"] == same["difference_high"] == 0
    lead = tfrl.evaluate(always_right, 200, baseline=slips, seed=0, **options)
    assert 0 < lead["difference_low"] < 12 * 3 / 16 < lead["difference_high"]
    assert lead["difference"] == pytest.approx(12 - lead["baseline_reward_mean"])


@pytest.mark.slow
def test_the_command_finds_a_better_rule_and_draws_it(tmp_path):
    random = np.random.default_rng(0)
    data = log_of(Match(), lambda *_: random.integers(2), 400)
    dataclasses.replace(data, action_probs=np.full(data.steps, 0.5)).save(tmp_path / "log.npz")
    rule = "tests.offline.tasks:always_right"
    done = cli(f"evaluate --policy={rule} --data=log.npz --out=a.png --json", tmp_path)
    result = json.loads(done.stdout)
    assert (result["verdict"], result["warnings"]) == ("better", [])
    assert result["estimate"] == pytest.approx(6, abs=0.15)
    assert result["logged_mean"] == pytest.approx(data.returns.mean())
    assert result["estimators"]["importance_sampling"]["estimate"] == pytest.approx(6)
    assert (tmp_path / "a.png").stat().st_size > 5000


@pytest.mark.slow
def test_a_cue_that_only_the_logger_used_does_not_flatter_a_rule_without_one():
    """Where the logger took action 0, that was mostly right. Taken always, it is right in half."""
    task, cue = exact_tasks.cue_table(6)
    data = task.log(np.where(np.eye(2)[cue], 0.8, 0.2), 1000, np.random.default_rng(0))
    result = tfrl.evaluate(lambda obs: 0, data=data)
    assert holds(result, 1.5)
    assert result["verdict"] == "worse"


@pytest.mark.slow
def test_continuous_actions_are_judged_without_probabilities():
    case = exact_tasks.steering(np.random.default_rng(4))
    result = tfrl.evaluate(case.rule, data=case.data)
    assert holds(result, case.truth)
    assert (result["verdict"], list(result["estimators"])) == ("better", ["fitted_q"])


@pytest.mark.slow
def test_an_action_that_the_log_lacks_in_some_states_gives_unknown():
    case = exact_tasks.holed(np.random.default_rng(6))
    result = tfrl.evaluate(case.rule, data=case.data)
    assert case.truth < case.logged - 3
    assert result["verdict"] == "unknown"
    assert "has no example of" in result["warnings"][0]


@pytest.mark.parametrize(
    ("share", "distance", "low", "high"), [(1, 9, 0.9, 1), (0.05, 9, 0, 0.09), (1, 0, 0, 0)]
)
def test_a_sampling_policy_strays_if_a_rare_action_becomes_its_habit(share, distance, low, high):
    """In the log it takes 1 once in twenty times, and on its own in `share` of its steps."""
    random, zeros = np.random.default_rng(0), np.zeros(2000)
    data = tfrl.Episodes.from_arrays(zeros[:, None], [0, 1] * 1000, zeros, episode_length=200)
    chosen = np.float32(random.random((2000, 64, 1)) < 0.05)

    def play(rows, state):
        return np.float32(random.random((len(rows), 1)) < share), None

    def step(rows, t, actions, state):
        return np.zeros((len(rows), 1)), np.full((len(rows), 1), float(distance)), None

    world = simulation.World(zeros[:, None], zeros[:, None], step)
    found = simulation.strays(whole(data), world, replaying.Replayed(chosen, play), 0)
    assert low <= found <= high


@pytest.mark.slow
@pytest.mark.parametrize(("idle_days", "strays"), [(6, True), (0, False)])
def test_a_memory_that_leads_itself_out_of_the_log_gives_unknown(idle_days, strays, tmp_path):
    class Despairs:
        """After three days with no stock, which the log hardly has, it never orders again."""

        day = empty = 0

        def __call__(self, obs):
            self.day += 1
            self.empty = self.empty + 1 if obs[0] == 0 or self.empty > 2 else 0
            return depot.reorder(obs) * (self.day > idle_days and self.empty < 3)

    depot.write_rules_log(log := tmp_path / "log.csv", months=4, seed=0)
    # Inputs that never change within an episode must not hide it.
    columns = depot.COLUMNS | {"obs": ["Stock", "Sold", "Site", "Month"]}
    result = tfrl.evaluate(Despairs, data=log, columns=columns)
    assert holds(
        result, tfrl.evaluate(Despairs, 500, env=depot.Depot, seed=0)["episode_reward_mean"]
    )
    assert any("history unlike any" in x for x in result["warnings"]) == strays
    assert result["can_tell"] != strays


@pytest.mark.slow
def test_a_logger_that_saw_more_than_it_wrote_makes_the_estimators_disagree():
    """It takes 1 when things are going well anyway, and 1 itself does harm."""
    data = confounded(4000, (0.8, 0.2), worth=1, harm=0.2)
    result = tfrl.evaluate(lambda obs: 1, data=data)
    assert result["estimators"]["fitted_q"]["low"] > result["logged_mean"]
    assert result["estimate"] == pytest.approx(0.3, abs=0.04)
    assert result["verdict"] == "unknown"
    assert "disagree" in result["warnings"][0]


@pytest.mark.slow
def test_probabilities_that_show_a_hidden_cause_keep_fitted_q_from_a_verdict():
    """In bad times it almost never takes 1, which does harm."""
    data = confounded(3000, (0.6, 0.002), worth=3, harm=1)
    result = tfrl.evaluate(lambda obs: 1, data=data)
    assert result["estimators"]["fitted_q"]["low"] > result["logged_mean"]
    assert (result["verdict"], holds(result, 0.5)) == ("unknown", True)


@pytest.mark.slow
def test_an_arm_that_happened_to_get_no_rare_click_is_not_called_worse():
    arms = np.arange(4000) % 10
    clicks = (np.random.default_rng(0).random(4000) < 0.005) & (arms > 0)
    data = tfrl.Episodes.from_arrays(np.zeros((4000, 1)), arms, 1.0 * clicks, np.ones(4000, bool))
    result = tfrl.evaluate(lambda obs: 0, data=data)
    assert (result["verdict"], holds(result, 0.005)) == ("unknown", True)


@pytest.mark.slow
def test_an_export_is_not_called_better_on_its_own_training_data(tmp_path):
    random = np.random.default_rng(0)
    data = log_of(Match(), lambda seen, _: int((seen[-1][0] > 0) == (random.random() < 0.7)), 200)
    tfrl.train(tfrl.BCConfig(data=data, seed=0), stop_steps=1, export_dir=tmp_path)
    result = tfrl.evaluate(tmp_path, data=data)
    assert result["low"] > result["logged_mean"]
    assert result["verdict"] == "unknown"
    assert "was trained on" in result["warnings"][0]

import contextlib
import json

import gymnasium
import numpy as np
import pytest

import tfrl
from benchmarks.limit_tasks import Offers
from tests.helpers import cli, same_weights, tiny
from tfrl.analysis import comparison, curves
from tfrl.configs import plain
from tfrl.learning.constraints import Prices
from tfrl.specs.episode import EpisodeStats, keeps_limits, summary
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task
from tfrl.training.ending import Ending
from tfrl.training.final_score import better_way, measure
from tfrl.training.limits import Limits

OFFERS = "benchmarks.limit_tasks:Offers-v0"
LARGE = {"train_batch_size": 500, "rollout_fragment_length": 25, "num_envs_per_worker": 20}


def episodes(costs, limit, reward=0.0):
    return [EpisodeStats(reward, 1, {}, costs={"x": (cost, limit)}) for cost in costs]


def test_a_summary_has_each_mean_cost_and_the_share_over_its_limit():
    found = summary(played := episodes([0.1 + 0.2, 0.2, 0.7, 0], 0.3))
    assert (found["cost_mean/x"], found["cost_over_share/x"]) == (pytest.approx(0.3), 0.25)
    assert keeps_limits(played)
    assert not keeps_limits(played, 1)


def test_the_way_to_play_keeps_the_limit_whichever_earns_more():
    within, over = [4] * 10, [7] * 10
    assert better_way(episodes(over, 5, 9), episodes(within, 5, 1), []) == "sampled"
    assert better_way(episodes(within, 5, 1), episodes(over, 5, 9), []) == "greedy"
    assert better_way(episodes(within, 5, 1), episodes(within, 5, 9), []) == "sampled"
    assert better_way(episodes([0], 5, 9), episodes([4], 5, 1), []) == "sampled"


def test_greedy_play_whose_first_episodes_were_lucky_is_not_stored():
    def play(count, seed, explore, _):
        return episodes([float(not explore and x >= 12) for x in range(seed, seed + count)], 0.05)

    score = measure(play, 0, 60, 10, [])
    assert score.acts == "sampled" and len(score.episodes) > 12


@pytest.mark.slow
def test_a_policy_samples_until_it_is_scored_and_new_limits_are_judged_anew(tmp_path):
    config = tiny(model="gru", env=OFFERS, constraints={"spent": 25}, **LARGE)
    with config.build() as algorithm:
        assert algorithm.policy.description.acts == "sampled"
    limits = {"run_dir": tmp_path, "resume": True, "stop_return": 1}
    first = tfrl.train(config, **limits, stop_steps=5000)
    assert first["final/keeps_limits"] == 1 and (tmp_path / "best").exists()
    steps = first["timesteps_total"] + 1
    second = tfrl.train(config.replace(constraints={"spent": -1}), **limits, stop_steps=steps)
    assert (second["final/keeps_limits"], second["cost_over_share/spent"]) == (-1, 1)
    assert not (tmp_path / "best").exists()


@pytest.mark.slow
def test_an_earlier_policy_stands_in_and_a_resume_goes_on_from_the_last(tmp_path, caplog):
    config = tiny(env=OFFERS, constraints={"spent": 15}, **LARGE)
    with config.build() as algorithm, contextlib.ExitStack() as cleanup:
        result, bias = algorithm.train(), algorithm.network.head.action.weights[-1]
        bias.assign([-9, 9])  # It takes every offer.
        algorithm.average.add(1)
        with caplog.at_level("INFO", "tfrl"):
            final = Ending(algorithm, Limits(stop_steps=1), cleanup).now(result)
        assert final["final/keeps_limits"] == 1 and "is kept" in caplog.text
        algorithm.save(tmp_path)
    assert tfrl.evaluate(tmp_path, 20, seed=0, explore=True)["cost_mean/spent"] < 15
    with tfrl.restore(tmp_path) as resumed:
        assert resumed.train()["cost_mean/spent"] > result["cost_mean/spent"] + 3


def test_the_stored_policy_is_a_mean_that_counts_an_iteration_cut_short():
    with tiny().build() as algorithm:
        algorithm.stats.iterations, bias = 29, algorithm.network.head.action.weights[-1]
        bias.assign([4, 0])
        algorithm.end_iteration()  # The mean then spans two.
        algorithm.use_average(True)
        assert bias.numpy().tolist() == [2, 0]
        algorithm.use_average(False)
        assert bias.numpy().tolist() == [4, 0]


def test_prices_settle_where_the_cost_meets_its_limit_in_any_unit():
    def learned_rewards(unit):
        random, prices = np.random.default_rng(0), Prices({"x": 5 * unit}, (8, 100), {})
        task = Task.of(Offers()).with_extras([], {"x": 1})
        rows = Fragment.zeros(task, 50, 4, 0)
        rows.reward[:], rows.extras["cost/x"][:] = random.random((2, 50, 4)) * [[[1]], [[unit]]]
        prices.observe(rows)
        mean = 10
        for _ in range(300):  # At a price of 2, a policy would come to a mean cost of 5.
            mean += 0.2 * (10 / max(prices.status()["cost_price/x"] * unit, 0.5) - mean)
            prices.follow(episodes(unit * random.normal(mean, 1, 50), 5 * unit), 100)
        assert prices.status()["cost_price/x"] * unit == pytest.approx(2, rel=0.2)
        return prices.penalised(rows).learned_reward

    np.testing.assert_allclose(learned_rewards(1), learned_rewards(1000), atol=1e-4)


def vector():
    return gymnasium.vector.SyncVectorEnv([lambda: Offers(fee=1)] * 4)


@pytest.mark.parametrize(
    ("algo", "settings"),
    [
        ("ppo", {"env": lambda: Offers(fee=1)}),
        ("ppo", {"env": vector}),
        ("sac", {"env": lambda: Offers(fee=1)}),
        pytest.param(
            "ppo",
            {"env": OFFERS, "env_config": {"fee": 1}, "num_env_processes": 2},
            marks=pytest.mark.slow,
        ),
    ],
)
def test_costs_reach_the_learner_and_the_results_from_every_kind_of_sampling(algo, settings):
    config = tiny(algo, constraints={"spent": 19}, timesteps_per_iteration=200, **settings)
    with config.build() as algorithm:
        (piece,) = algorithm.workers.gather_round()[0].pieces
        result = algorithm.train()
    rows = piece.fragment
    np.testing.assert_array_equal(rows.extras["cost/spent"][1:], 1 + rows.action[:-1, :, 0])
    assert 20 <= result["cost_mean/spent"] <= 40
    assert (result["cost_over_share/spent"], result["cost_price/spent"] > 0) == (1, True)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"env": Offers, "constraints": {"spend": 1}}, r"'spend'.*\['spent'\]"),
        ({"env": Offers, "constraints": {"spent": "few"}}, "constraints.spent"),
        ({"env": Offers, "algo": "dqn"}, "no setting 'constraints'"),
        ({"env": Offers, "algo": "sac", "data": "log.csv"}, "`data` does not have"),
        ({"env": "tests.games:Shifts"}, "several agents"),
    ],
)
def test_limits_that_cannot_be_honoured_are_refused_at_the_start(settings, words):
    with pytest.raises(tfrl.ConfigError, match=words):
        plain.from_plain({"constraints": {"spent": 1}} | settings).build()


def test_a_rule_and_its_baseline_report_their_costs():
    options = {"env": Offers, "constraints": {"spent": 5}, "baseline": lambda obs: 0}
    scores = tfrl.evaluate(lambda obs: 1, 3, **options)
    assert (scores["cost_mean/spent"], scores["cost_over_share/spent"]) == (20, 1)
    assert scores["baseline_cost_mean/spent"] == 0


@pytest.mark.slow
@pytest.mark.parametrize(("limit", "least", "most"), [(5, 3.9, 5.2), (25, 9.3, 20)])
def test_the_stored_policy_keeps_a_limit_and_is_free_under_a_loose_one(
    limit, least, most, tmp_path
):
    config = tfrl.PPOConfig(env=OFFERS, constraints={"spent": limit}, seed=0)
    result = tfrl.train(
        config, run_dir=tmp_path / "a", stop_steps=150_000, export_dir=tmp_path / "b"
    )
    assert result["final/keeps_limits"] == 1
    for policy in tmp_path / "b", tmp_path / "a/best":
        scores = tfrl.evaluate(policy, 300, env=OFFERS, seed=0)
        assert scores["cost_mean/spent"] <= most
    assert tfrl.evaluate(tmp_path / "a", 300, seed=0)["episode_reward_mean"] >= least
    (group,) = comparison.compare([tmp_path / "a"]).groups
    assert group.costs["cost_mean/spent"] == result["final/cost_mean/spent"]
    labels = [x.get_ylabel() for x in curves.plot([tmp_path / "a"], tmp_path / "a.png").axes]
    assert labels[1:] == ["cost_mean/spent", "cost_over_share/spent"]


@pytest.mark.slow
def test_a_limit_out_of_reach_has_its_own_status_and_no_return_ends_the_run(tmp_path):
    limits = "--set=constraints.spent=10 --set=env_config.fee=1 --stop_return=0.01 --stop_steps=3e4"
    done = cli(f"train --env={OFFERS} {limits} --run_dir=a --seed=0", tmp_path)
    assert done.returncode == 4
    assert (
        "The limit of 10 on spent is not met. The least mean that was reached is 2" in done.stdout
    )
    assert not (tmp_path / "a/best").exists()
    last = json.loads((tmp_path / "a/metrics.jsonl").read_text().splitlines()[-1])
    assert last["timesteps_total"] >= 30_000


@pytest.mark.slow
@pytest.mark.parametrize("algo", ["ppo", "sac"])
def test_an_exact_resume_keeps_the_prices_and_the_costs_so_far(algo, tmp_path):
    settings = {"exact_resume": True, "timesteps_per_iteration": 130, "constraints": {"spent": 2}}
    with tiny(algo, env=OFFERS, **settings).build() as unbroken:
        unbroken.train()
        unbroken.save(tmp_path)
        expected = unbroken.train()
    with tfrl.restore(tmp_path) as resumed:
        result = resumed.train()
    assert all(result[key] == expected[key] for key in ("cost_mean/spent", "cost_price/spent"))
    assert same_weights(resumed.get_weights(), unbroken.get_weights())


@pytest.mark.slow
@pytest.mark.thorough
def test_a_workers_costs_are_priced_and_no_evaluation_over_the_limit_is_the_best(tmp_path):
    prices = []
    for name, limit in ("loose", 25), ("out-of-reach", -1):
        config = tiny(env=OFFERS, constraints={"spent": limit}, evaluation_interval=1, **LARGE)
        config = config.replace(num_workers=int(limit < 0))
        result = tfrl.train(config, stop_steps=2000, run_dir=tmp_path / name)
        assert (tmp_path / name / "best").exists() == (limit > 0)
        prices.append(result["cost_price/spent"])
        assert 0 <= result["evaluation/cost_mean/spent"] <= 20
    assert prices[1] > prices[0]

"""What a run reports is what its stored policy does."""

import json
import logging
import math
import signal

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import tfrl
from tests.helpers import Toy, same_weights, tiny
from tfrl.envs import graph, graph_batch, playing
from tfrl.specs.episode import EpisodeStats
from tfrl.specs.task import Task
from tfrl.storage import checkpoint
from tfrl.training import final_score
from tfrl.training.algorithm import Algorithm
from tfrl.training.final_score import EPISODES, HIGH, LOW, MEAN
from tfrl.training.limits import Limits
from tfrl.training.signals import OutOfTime


def episodes(rewards, length=10):
    return [EpisodeStats(float(reward), length, {}) for reward in rewards]


def playing_with(greedy, sampled, noise=1.0, lengths=(10, 10)):
    def play(count, seed, explore, max_steps):
        luck = np.random.default_rng([seed, explore]).normal(0, noise, count)
        return episodes((greedy, sampled)[explore] + luck, min(lengths[explore], max_steps))

    return play


@pytest.mark.parametrize("budget", [100, 1000, 10**6])
@pytest.mark.parametrize(("means", "acts"), [((9, 0), "greedy"), ((0, 9), "sampled")])
def test_the_better_way_is_scored_within_the_budget(means, acts, budget):
    score = final_score.measure(playing_with(*means), 0, budget, 2, episodes([0, 1, 2]))
    assert score.acts == acts and score.steps <= budget
    assert 0.7 * min(budget / 10, 100) <= len(score.episodes) <= 100
    assert final_score.keys(score)[MEAN] == pytest.approx(9, abs=1)


@pytest.mark.parametrize("budget", [300, 30_000])
@pytest.mark.parametrize(("lengths", "seen"), [((10**9, 10), episodes([0, 1])), ((10**9,) * 2, [])])
def test_episodes_that_never_end_stay_within_the_budget(lengths, seen, budget):
    score = final_score.measure(playing_with(0, 9, lengths=lengths), 0, budget, 2, seen)
    assert score.acts == "sampled" and score.steps <= budget
    assert final_score.keys(score)["final/episodes_cut_off"] == (0 if seen else 2)


def test_what_was_played_before_the_time_ran_out_counts():
    def play(count, seed, explore, max_steps):
        if explore:
            raise OutOfTime
        return episodes([3] * count)

    result = final_score.keys(final_score.measure(play, 0, 100, 2, []))
    assert "scores 3 on the one new episode" in final_score.in_words(result)


@pytest.mark.slow
def test_a_resume_gives_the_score_that_a_signal_prevented(tmp_path, monkeypatch):
    real, config = Algorithm.train, tiny("a2c", env=Corridor, train_batch_size=400, lr=0)
    monkeypatch.setattr(Algorithm, "train", lambda x: signal.raise_signal(signal.SIGINT) or real(x))
    with pytest.raises(KeyboardInterrupt):
        tfrl.train(config, run_dir=tmp_path, stop_steps=1)
    assert "acts" not in checkpoint.read(tmp_path).state
    assert MEAN in tfrl.train(config, run_dir=tmp_path, stop_steps=1, resume=True)
    assert checkpoint.read(tmp_path).state["acts"] == "sampled"


def test_a_tie_is_played_greedily_and_a_tiny_run_plays_three_episodes():
    score = final_score.measure(playing_with(1, 1, noise=0), 0, 5, 2, episodes([1, 1]))
    assert (score.acts, len(score.episodes), score.steps) == ("greedy", 2, 30)


@pytest.mark.parametrize("budget", [0, 300])
def test_the_interval_covers_the_true_mean(budget):
    seen = episodes([0, 1, 2])
    scores = (
        final_score.measure(playing_with(5, 5), x, budget, 2, seen) for x in range(0, 15000, 50)
    )
    covered = [x[LOW] <= 5 <= x[HIGH] for x in map(final_score.keys, scores)]
    assert 0.91 <= np.mean(covered) <= 0.985


def test_training_episodes_alone_never_count_as_reached():
    limits, config = Limits(stop_return=5), tfrl.PPOConfig()
    result = {"episodes_in_window": 100, "episode_reward_mean": 9}
    assert limits.looks_solved(result, config) and not limits.solved(result, config)
    assert not limits.solved(result | {MEAN: 4.9, EPISODES: 100}, config)
    assert not limits.solved(result | {MEAN: 9, EPISODES: 2}, config)
    assert limits.solved(result | {MEAN: 5, EPISODES: 10}, config)


class Corridor(gym.Env):
    """All cells look alike and the second swaps the actions, so only a random policy arrives
    (Sutton and Barto, example 13.1)."""

    observation_space, action_space = spaces.Discrete(1), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.at = self.t = 0
        return 0, {}

    def step(self, action):
        self.at, self.t = (
            max(self.at + (1 if (action == 1) != (self.at == 1) else -1), 0),
            self.t + 1,
        )
        return 0, -1.0, self.at == 3, self.t == 100, {}


@pytest.mark.slow
def test_a_policy_that_must_sample_does_so_wherever_it_is_stored(tmp_path):
    config = tiny("a2c", env=Corridor, train_batch_size=400, lr=0)
    run, export = tmp_path / "run", tmp_path / "export"
    result = tfrl.train(config, run_dir=run, export_dir=export, stop_return=-25, stop_steps=9000)
    assert result["timesteps_total"] < 9000 and result[EPISODES] >= 10
    assert result[LOW] < -12 < result[HIGH]  # A fair coin's exact value.
    rows = [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]
    assert [MEAN in row for row in rows] == [False] * (len(rows) - 1) + [True]
    assert json.loads((export / "1/assets.extra/tfrl.json").read_text())["acts"] == "sampled"
    assert (
        checkpoint.read(run).state["acts"]
        == checkpoint.read(run / "best").state["acts"]
        == "sampled"
    )

    def score(source, **options):
        return tfrl.evaluate(source, 10, env=Corridor, seed=0, **options)["episode_reward_mean"]

    assert score(export) == score(run) == score(export, explore=True) > -25
    assert score(export, explore=False) == -100


@pytest.mark.slow
def test_weights_that_fall_short_train_on(monkeypatch, caplog):
    """Training's episodes reach the target throughout, and new ones only from step 600."""
    real, tried = Algorithm.score_policy, []

    def score_policy(self, least):
        tried.append(self.stats.timesteps)
        if len(tried) == 1:
            raise ConnectionError("The simulator has dropped.")
        score = real(self, least)
        return score if tried[-1] >= 600 else score._replace(episodes=episodes([1] * least))

    monkeypatch.setattr(Algorithm, "score_policy", score_policy)
    config = tiny("a2c", env=Toy, env_config={"length": 2, "reward": 1.0}, metrics_window=10)
    with caplog.at_level(logging.INFO, "tfrl"):
        result = tfrl.train(config, stop_return=2, stop_steps=5000)
    assert tried[0] < 50 and 3 < len(tried) < 8 and "Training goes on" in caplog.text
    assert result["timesteps_total"] == tried[-1] < 5000 and result[MEAN] == 2


@pytest.mark.slow
@pytest.mark.parametrize("is_only_copy", [False, True])
def test_scoring_is_cheap_and_leaves_an_exact_resume_exact(tmp_path, is_only_copy):
    made = []

    def make(config):
        if is_only_copy and any(not env.closed for env in made):
            raise OSError("The licence is in use.")
        made.append(Toy({"length": 7}))
        return made[-1]

    copies = {"num_envs_per_worker": 1 if is_only_copy else 2, "stagger_envs": False}
    config = tiny("a2c", env=make, exact_resume=True, train_batch_size=100, **copies)
    whole = tfrl.train(config, run_dir=tmp_path / "whole", stop_steps=1000)
    extra = sum(len(env.actions) for env in made) - whole["timesteps_total"]
    assert 0 < extra <= 0.05 * whole["timesteps_total"] and all(env.closed for env in made)
    assert MEAN in tfrl.train(config, run_dir=tmp_path / "parts", stop_steps=300)
    parts = tfrl.train(config, run_dir=tmp_path / "parts", stop_steps=1000, resume=True)
    assert same_weights(
        *(checkpoint.read(tmp_path / x).arrays("model") for x in ("whole", "parts"))
    )
    assert parts[MEAN] == whole[MEAN]


@pytest.mark.slow
def test_a_learner_thread_cannot_move_the_weights_after_they_are_scored(tmp_path, monkeypatch):
    real, scored = Algorithm.score_policy, []

    def score_policy(self, least):
        scored.append(self.get_weights())
        return real(self, least)

    monkeypatch.setattr(Algorithm, "score_policy", score_policy)
    result = tfrl.train(tiny("impala"), run_dir=tmp_path, callback=lambda x: "learner/loss" in x)
    assert math.isfinite(result[MEAN])
    assert same_weights(scored[0], checkpoint.read(tmp_path).arrays("model"))


def test_a_batch_in_the_graph_plays_the_episodes_of_its_gymnasium_form():
    env = gym.make("tfrl/StatelessCartPoleGraph-v0")
    rows = graph_batch.GraphBatch(graph.unwrap(env), 3, Task.of(env)).begin(5)
    lengths = np.zeros(3, int)
    while running := np.flatnonzero(~rows.is_last).tolist():
        rows.step([(rows.obs[0][:, 1] > 0).astype(np.int64)], running)
        lengths[running] += 1

    def act(steps):
        return [(int(obs[1] > 0), 0) for obs, *_ in steps]

    assert lengths.tolist() == [playing.play(act, [env], 5 + i, 999)[0].length for i in range(3)]
    assert len(set(lengths)) > 1

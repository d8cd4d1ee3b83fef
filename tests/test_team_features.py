"""Whatever one agent can do, a team can."""

import os

import numpy as np
import pytest
from gymnasium import spaces

import tfrl
from tests.games import Depot, Nim, Relay, Shifts, Signal
from tests.helpers import same_weights, tiny
from tests.sampling import sampled
from tests.test_resume import resumes_exactly
from tfrl.storage import checkpoint

SPREAD = {"env": "mpe2.simple_spread_v4", "env_config": {"N": 2, "max_cycles": 7}}
TURNS = {"env": Nim, "policies": {"a": "a", "b": "b"}}
UNNAMED = {"env": Shifts, "env_config": {"named": False}}
QUICK = {"env": Signal, "seed": 1, "xla": False, "num_workers": 0, "gamma": 0.9}
QUICK |= {"model": tfrl.GRUConfig(hidden=[16], units=32), "rollout_fragment_length": 4}
DQN = {"lr": 5e-3, "epsilon": [[0, 0.3], [2000, 0.05]], "burn_in": 0, "num_envs_per_worker": 32}
DQN |= {"replay_capacity": 1000, "learning_starts": 200}
DQN |= {"train_batch_size": 128, "training_intensity": 8}
IMPALA = {"lr": 0.02, "entropy_coeff": 0.01, "lambda_": 1, "train_batch_size": 256}
IMPALA |= {"separate_critic": False}


@pytest.mark.slow
@pytest.mark.parametrize(
    "config",
    [tfrl.DQNConfig(**QUICK, **DQN), tfrl.IMPALAConfig(**QUICK, **IMPALA)],
    ids=lambda config: config.algo,
)
def test_a_task_that_needs_a_message_and_a_memory_is_learned_only_with_both(config):
    def trained(most, **changes):
        """The share of right answers, and the steps that it took. Guessing gets half."""
        with config.replace(**changes).build() as algo:
            while True:
                result = algo.train()
                is_over = result["timesteps_total"] >= most
                if is_over or result["episode_reward_mean"] > 1.85:
                    with algo.lock:
                        score = tfrl.evaluate(algo.policy, 100, seed=0)[
                            "agent_reward_mean/listener"
                        ]
                    if is_over or score > 0.95:
                        return score, result["timesteps_total"]

    score, steps = trained(100_000)
    assert score > 0.95
    assert trained(steps, model=tfrl.MLPConfig(hidden=[16]))[0] < 0.7
    assert trained(steps, env_config={"muted": True})[0] < 0.7


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "settings"),
    [
        ("sac", "gru", {"env": Signal}),
        ("apex", "mlp", TURNS),
        ("a3c", "mlp", TURNS | {"grads_per_step": 2}),
        ("a2c", "mlp", TURNS | {"sample_async": True}),
        ("impala", "mlp", {"env": Nim, "self_play": True}),
    ],
)
def test_every_policy_learns_and_resumes(name, model, settings, tmp_path, caplog):
    with tiny(name, model, **settings).build() as algo:
        before, learners = algo.get_weights(), algo.policies.learners
        while min(learner.state["updates"] for learner in learners.values()) < 5:
            result = algo.train()
        for _ in range(20):  # A learner thread may have made those updates from very few steps.
            if result.get("self_play/pool_size") == 1:
                result = algo.train()
        assert result.get("self_play/pool_size", 2) > 1
        algo.save(tmp_path)
    saved = checkpoint.read(tmp_path).arrays("model")
    for policy in learners:
        kernels = [x for x in saved if x.startswith(f"policies/{policy}/head/action/kernel")]
        assert kernels and not any(np.array_equal(saved[x], before[x]) for x in kernels)
    with tfrl.restore(tmp_path) as algo:
        assert same_weights(algo.get_weights(), saved) and "starts empty" not in caplog.text


def test_replay_keeps_each_agents_steps_in_order_and_makes_room_for_more_agents(tmp_path):
    def make(context):  # The first episode, in which the agents are found, has only one.
        class Crowd(Shifts):
            def reset(self, seed=None, options=None):
                self.hours = {"w_0": (0, 5)} if seed == 0 else Shifts().hours
                return super().reset(seed)

        return Crowd(named=False)

    tfrl.register_env("crowd", make)
    with tiny("dqn", env="crowd", n_step=1, learning_starts=10**6, compile=False).build() as algo:
        assert [role.agents for role in algo.team] == [("w_0",)]
        algo.train()
        rows, stored = algo.source.replay.sample(2000, 0).windows, algo.source.replay.filled()
        algo.save(tmp_path)
    (agent, t), (next_agent, next_t) = rows.obs[-1].swapaxes(1, 2)
    assert set(zip(agent, t, strict=True)) == {(0, x) for x in range(5)} | {(1, 0), (1, 1), (2, 3)}
    np.testing.assert_array_equal([next_agent, next_t], [agent, t + 1])
    np.testing.assert_array_equal(rows.reward[1], 10 * agent + next_t)
    with tfrl.restore(tmp_path) as algo:
        assert algo.source.replay.filled() == stored


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "model", "settings"),
    [
        ("a2c", "gru", SPREAD | {"stagger_envs": True, "hold_noise": True}),
        ("pg", "mlp", {"env": Nim, "self_play": True, "timesteps_per_iteration": 60}),
        ("dqn", "mlp", UNNAMED | {"exploration_bonus": True}),
    ],
)
def test_an_exact_resume_ends_like_an_unbroken_run(name, model, settings, tmp_path, caplog):
    resumes_exactly(tiny(name, model, **settings), tmp_path)
    assert "new episodes" not in caplog.text


def test_a_lent_game_is_replayed_with_its_actions(caplog):
    with tiny(
        "pg", env=Relay, train_batch_size=12, rollout_fragment_length=3, exact_resume=True
    ).build() as algo:
        sampled(algo, 4, "r")
        algo.workers.lend_env(lambda env: env.reset())
        assert algo.foreach_env(lambda env: env.t) == [3] * 4 and "new episodes" not in caplog.text


def test_a_game_that_goes_another_way_is_named_and_begins_anew(tmp_path, caplog):
    with tiny("pg", env=Depot, exact_resume=True, compile=False).build() as algo:
        sampled(algo, 4, "policy")
        algo.foreach_env(lambda env: setattr(env, "state", lambda: [99]))
        algo.workers.lend_env(lambda env: None)
        assert "environment 0 gave other observations" in caplog.text
        assert sampled(algo, 8, "policy").is_first[0, :4].all()


@pytest.mark.slow
def test_processes_change_no_result():
    def run(count):
        with tiny("a2c", num_env_processes=count, **SPREAD).build() as algo:
            returns = [algo.train()["episode_reward_mean"] for _ in range(4)]
            pids = set(algo.foreach_env(lambda env: os.getpid()))
            return algo.get_weights(), returns[-1], len(pids)

    one, two = run(1), run(2)
    assert same_weights(one[0], two[0]) and one[1] == two[1] and (one[2], two[2]) == (1, 2)


@pytest.mark.parametrize("stagger", [False, True])
def test_games_that_end_together_are_spread_out_only_if_asked(stagger):
    settings = {"env_config": {"hours": [(0, 19)]}} | ({"stagger_envs": True} if stagger else {})
    with tiny("pg", env=Shifts, compile=False, **settings).build() as algo:
        times = [set(sampled(algo, 4, "w_0").obs[-1][0, :, 1]) for _ in range(8)]
    assert (len(times[-1]) > 1) == stagger


@pytest.mark.parametrize("hold", [False, True])
def test_noise_is_held_only_if_asked(hold):
    class Long(Signal):
        def action_space(self, agent):
            return spaces.Discrete(10)

        def step(self, actions):
            self.t = 1
            return super().step(actions)

    settings = {"hold_noise": True} if hold else {}
    with tiny("pg", env=lambda _: Long(), compile=False, **settings).build() as algo:
        actions = sampled(algo, 24, "speaker").action[:-1]
    repeats = np.mean(actions[1:] == actions[:-1])
    assert repeats > 0.8 if hold else repeats < 0.25


def test_a_policy_that_is_not_trained_does_not_explore():
    settings = {"env": Signal, "policies_to_train": ["listener"], "epsilon": 1.0, "compile": False}
    with tiny("dqn", learning_starts=10**6, **settings).build() as algo:
        sampled(algo, 4, "listener")
        players = algo.workers.pool.local_actor(0).players
    assert {name: float(x.actor.head.epsilon) for name, x in players.items()} == {
        "speaker": 0,
        "listener": 1,
    }

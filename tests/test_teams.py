import json
import os

import numpy as np
import pytest
from gymnasium import spaces
from PIL import Image

import tfrl
from tests.games import Abrupt, Depot, Nim, Relay, RLlibVolley, Shifts, Signal, Volley
from tests.helpers import same_weights, shake, tiny
from tests.promises.stored import ROOT
from tfrl.compat import rllib
from tfrl.learning.batch import unroll
from tfrl.rollout.league import League
from tfrl.serving import layout
from tfrl.serving.server.host import Host
from tfrl.specs.fragment import join


def columns(algo, rounds=6):
    """Each policy's columns, with no learning between them."""
    pieces = [x for _ in range(rounds) for each in algo.workers.gather_round() for x in each.pieces]
    return {k: join([x.fragment for x in pieces if x.policy == k]) for k in algo.policies.learners}


def episodes(fragment, field=-1):
    """Every distinct whole episode, as (observations, rewards, whether it terminated)."""
    found = set()
    for seat in set(fragment.env_id):
        own = fragment.columns(fragment.env_id == seat)
        assert np.array_equal(own.obs[field][0, 1:], own.obs[field][-1, :-1])
        rows = own.map_rows(lambda x: np.concatenate(x[:-1].swapaxes(0, 1)))
        assert np.array_equal(rows.mask, ~rows.is_last)
        for start, end in zip(*map(np.flatnonzero, (rows.is_first, rows.is_last)), strict=False):
            seen = rows.obs[field][start : end + 1].reshape(end + 1 - start, -1)[:, -1]
            found.add((tuple(seen), tuple(rows.reward[start : end + 1]), rows.terminated[end]))
    return found


@pytest.mark.slow
@pytest.mark.parametrize("named", [True, False])
def test_agents_that_leave_and_join_have_their_own_episodes_masks_and_memories(named):
    with tiny(model="gru", env=Shifts, env_config={"named": named}).build() as algo:
        shake(algo)
        fragment = columns(algo)["w"]
        assert episodes(fragment) == {
            ((0, 1, 2, 3, 4, 5), (0, 1, 2, 3, 4, 5), False),
            ((0, 1, 2), (0, 11, 12), True),
            ((3, 4), (0, 24), True),
        }
        # From a column's stored state, training sees what acting did.
        actor = algo.network
        rows = fragment._replace(obs=actor.task.actor_fields(fragment.obs))
        again = unroll(actor, rows)[0].policy.log_prob(rows.action).numpy()
        real = rows.mask[:-1]
        np.testing.assert_allclose(again[:-1][real], rows.log_prob[:-1][real], atol=1e-5)
        assert ("agent" in actor.task.obs.space.spaces) == named
        result = algo.train()
    assert [result[f"agent_reward_mean/w_{i}"] for i in range(3)] == [15, 23, 24]
    assert (result["episode_reward_mean"], result["episode_len_mean"]) == (62, 5)
    assert 0 <= result["timesteps_total"] - 5 * result["episodes_total"] <= 4 * 4


@pytest.mark.parametrize(
    ("env", "last_seen"), [(Volley, (3, 3)), (RLlibVolley, (2, 3)), (Abrupt, (2, 1))]
)
def test_a_reward_during_anothers_turn_goes_to_the_move_before_it(env, last_seen):
    with tiny(env=env, policies={"first": "a", "second": "b"}).build() as algo:
        found = columns(algo)
        stats = algo.stats.result(1.0)
    assert episodes(found["first"]) == {((0, 2, last_seen[0]), (0, 1 - 20, 3), True)}
    assert episodes(found["second"]) == {((1, last_seen[1]), (0, 2 - 30), True)}
    assert (stats["agent_reward_mean/a"], stats["agent_reward_mean/b"]) == (-16, -38)
    assert stats["episode_len_mean"] == 3


def test_an_agent_that_is_away_is_paid_and_its_critic_keeps_what_it_last_saw():
    with tiny(env=Depot, env_config={"back": 9}, policies={"a": "a", "b": "b"}).build() as algo:
        before = columns(algo, 9)  # 45 rows, which is three steps into the seventh episode.
        assert algo.workers.lend_env(lambda env: env.reset()[0].keys()) == {"a", "b"}
        found = {name: join([before[name], x]) for name, x in columns(algo).items()}
    assert episodes(found["b"]) == {((0, 1, 2), (0, 1, 11), True), ((0, 1, 2), (0, 1, 1), True)}
    np.testing.assert_array_equal(*found["b"].obs)
    # The shorter ones are the lent environment's, which were cut short.
    assert episodes(found["a"]) == {
        ((0, 1, 2, 3, 4, 5, 6), (0, 1, 1, 1, 1, 1, 11), True),
        ((0, 1, 2, 3), (0, 1, 1, 1), False),
    }


def test_an_agent_with_an_empty_mask_waits():
    with tiny(env=Relay).build() as algo:
        shake(algo)
        found, policy = columns(algo)["r"], algo.policy["r_1"]
        for info, action in zip(Relay().reset()[1].values(), ([2, 1], [0, 0]), strict=True):
            assert policy.act({"observation": 0} | info, explore=True)[0].tolist() == action
    assert episodes(found) == {((0, 1, 2, 3, 4), (0, 1, 1, 1, 1), True)}
    assert not found.log_prob.any()


@pytest.mark.parametrize("has_state", [True, False])
def test_only_the_critic_sees_the_state_or_else_every_observation(has_state):
    with tiny(env=Shifts, env_config={"has_state": has_state}).build() as algo:
        central, _, agent, own = columns(algo, 2)["w"].obs
        assert len(algo.network.task.obs.fields) == 3
    np.testing.assert_array_equal(agent, own[..., 0])
    expected = [101] if has_state else [0, 1, 1, 1, 0, 0]  # The third agent has yet to join.
    assert {tuple(x) for x in central[own[..., 1] == 1]} == {tuple(expected)}


@pytest.mark.slow
def test_a_team_resumes_evaluates_exports_and_is_served(tmp_path):
    run, served = tmp_path / "run", tmp_path / "served"
    policies = {"early": ["w_[01]"], "late": ["w_2"]}
    config = tiny(model="gru", env=Shifts, policies=policies, policies_to_train="early")
    config = config.replace(evaluation_interval=1, evaluation_episodes=1, info_metrics=["t"])
    result = tfrl.train(config, run_dir=run, stop_steps=1, export_dir=served)
    assert result["evaluation/agent_reward_mean/w_1"] == 23
    assert "learner/early/loss" in result and "learner/late/loss" not in result
    with tfrl.restore(run) as algo:
        assert algo.policies.updates == 1
        weights = algo.get_weights()
    assert weights["policies/early/head/action/kernel0"].any()
    assert not weights["policies/late/head/action/kernel0"].any()

    scores = tfrl.evaluate(served, 1, env=Shifts, video=tmp_path / "a.gif")
    assert scores["returns"] == [62] and scores["agent_reward_mean/w_2"] == 24
    assert Image.open(tmp_path / "a.gif").n_frames == 6
    obs = {"observation": np.ones(2, np.float32), "action_mask": np.ones(3, np.int8)}
    with Host(served / "early", "early", rest_api_port=0, port=0) as host:
        sources = run, served, host.rest_address
        states = [tfrl.load_policy(x, agent="w_1").act(obs)[1][:9] for x in sources]
    np.testing.assert_allclose(states[1:], [states[0]] * 2, atol=1e-5)
    assert not np.allclose(tfrl.load_policy(served, agent="w_0").act(obs)[1][:9], states[0])
    for wrong, message in [
        (lambda: tfrl.load_policy(served), "Give `agent`, one of: w_0, w_1, w_2"),
        (lambda: tfrl.load_policy(served, agent="w_3"), "No policy plays the agent 'w_3'"),
        (lambda: Host(served, "team"), "Serve each of its policies"),
        (lambda: tfrl.export(ROOT / "0.1.0/run", served), "another policy's export"),
        (lambda: tfrl.restore(run, policies={"early": "*"}), "same environment and `policies`"),
    ]:
        with pytest.raises(tfrl.ConfigError, match=message):
            wrong()

    # An export names its environment, and must not get a module imported by that.
    description = served / "late/1" / layout.DESCRIPTION
    description.write_text(json.dumps(json.loads(description.read_text()) | {"env": "this"}))
    (served / "late/1" / layout.CHECKSUMS).unlink()
    with pytest.raises(tfrl.ConfigError, match="names the module this"):
        tfrl.evaluate(served / "late", 1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"algo": "dqn", "data": "logs.csv"}, "holds the episodes of one"),
        ({"algo": "dqn", "central_critic": True}, "needs `separate_critic` or SAC"),
        ({"algo": "dqn", "env": Shifts, "replay_capacity": 100}, "12 agents in all games"),
        ({"policies": {"both": "*"}}, "cannot play both 'speaker'"),
        ({"policies": {"one": "speaker"}}, "'listener' to no policy"),
        ({"policies": {"one": "speakr"}}, "matches none of the agents"),
        ({"policies": {"../one": "speaker"}}, "should be a letter"),
        ({"policies_to_train": ["speakr"]}, "Did you mean 'speaker'"),
        ({"self_play": True}, "spaces must be equal"),
        ({"central_critic": True, "separate_critic": False}, "needs `separate_critic`"),
        ({"env": "CartPole-v1", "self_play": True}, "this environment has one"),
        ({"env": "mpe2.simple_spread_v4", "env_config": {"n": 2}}, "no `env_config` key 'n'"),
        ({"env": "mpe/simple_spread-v4", "env_config": {"n": 2}}, "no `env_config` key 'n'"),
        ({"env": "json"}, "no function `parallel_env` or `env`"),
    ],
)
def test_what_cannot_work_is_refused(settings, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        tiny(**{"env": Signal} | settings).build()


def test_self_play_learns_from_no_move_of_a_past_copy():
    with tiny(env=Volley, self_play=True).build() as algo:
        weights = algo.get_weights()
        algo.learner.state["updates"] = 1  # The first copy stays.
        algo.set_weights(weights | {"policies/policy/head/action/bias0": np.array([0, 99.0])})
        fragment = columns(algo, 30)["policy"]
        assert fragment.action[:-1][fragment.mask[:-1]].all()
        assert 0.65 < fragment.count_steps() / algo.stats.timesteps < 0.85


def test_returns_that_sum_to_zero_choose_no_best_checkpoint_and_end_no_self_play(tmp_path):
    for env, has_best in (Nim, False), (Volley, True):
        run = tmp_path / env.__name__
        tfrl.train(
            tiny("pg", env=env, compile=False, train_batch_size=160), run_dir=run, stop_steps=150
        )
        assert (run / "best").exists() == has_best
    with pytest.raises(tfrl.ConfigError, match="`stop_return` does not apply to `self_play`"):
        tfrl.train(tiny(env=Nim, self_play=True), stop_return=0.9)


@pytest.mark.thorough
def test_self_play_resumes_without_the_adaptive_horizon(tmp_path, caplog):
    tfrl.train(tiny(model="gru", env=Nim, self_play=True), run_dir=tmp_path, stop_steps=1)
    with tfrl.restore(tmp_path, gamma=0.9, reward_loss_coeff=0) as algo:
        assert "learner/loss" in algo.train() and "a new pool" in caplog.text


def test_an_unreadable_neighbour_does_not_stop_an_export(tmp_path):
    description = tmp_path / "other/1" / layout.DESCRIPTION
    description.parent.mkdir(parents=True)
    description.write_text("{")
    layout.require_team_room(tmp_path, [], "saved_model")
    with pytest.raises(tfrl.CheckpointError, match="does not describe a policy"):
        layout.find_team(tmp_path)


def test_a_rating_settles_at_the_odds_of_winning_and_the_pool_spans_the_run():
    league = League(np.zeros(1), 0, 0)
    for outcome in [1, 1, 0, 1] * 500:
        league.rate(0, outcome)
        league.rate(1, 0)  # Against another copy.
    assert league.rating == pytest.approx(1200 + 400 * np.log10(3), abs=3)
    for updates in range(1, 401):
        league.follow(updates, np.array([updates]))
    assert [int(x[0]) for x in league.copies] == list(range(0, 400, 32))


@pytest.mark.slow
def test_rllibs_multi_agent_script_trains_acts_and_restores(tmp_path):
    config = rllib.PPOConfig().environment(lambda _: rllib.PettingZooEnv(Volley()))
    config.rollouts(num_rollout_workers=0).training(model={"fcnet_hiddens": [8]}, xla=False)
    config.training(train_batch_size=16, sgd_minibatch_size=16, num_sgd_iter=1)
    config.multi_agent(
        policies={"p_a": rllib.PolicySpec(), "p_b": (None, None, None, {})},
        policy_mapping_fn=lambda agent, episode, worker, **_: f"p_{agent}",
        policies_to_train=["p_a"],
    )
    with config.build() as algo:
        before, result = algo.get_weights(), algo.train()
        assert result["policy_reward_mean"] == {"p_a": -16, "p_b": -38}
        assert same_weights(before["p_b"], algo.get_weights()["p_b"])
        assert not same_weights(before["p_a"], trained := algo.get_policy("p_a").get_weights())
        assert algo.compute_single_action(0, policy_id="p_b") in (0, 1)
        path = algo.save(tmp_path)
    with rllib.Algorithm.from_checkpoint(path, env=RLlibVolley) as algo:
        assert same_weights(trained, algo.get_weights()["p_a"])
    config.multi_agent(policy_mapping_fn=lambda agent: f"p_{'ab'[os.urandom(1)[0] % 2]}")
    with pytest.raises(tfrl.ConfigError, match="from the agent's id alone"):
        config.validate()


@pytest.mark.slow
@pytest.mark.parametrize(("model", "learns"), [("gru", True), ("mlp", False)])
def test_a_listener_learns_to_remember_what_a_speaker_learns_to_say(model, learns):
    config = tfrl.PPOConfig(env=Signal, model=model, seed=1, xla=False, train_batch_size=512)
    result = tfrl.train(config.replace(num_epochs=4), stop_return=1.9, stop_steps=25_000)
    assert (result["agent_reward_mean/listener"] > 0.8) == learns


@pytest.mark.slow
def test_self_play_finds_the_winning_moves_and_resumes_with_its_pool(tmp_path):
    config = tfrl.PPOConfig(env=Nim, self_play=True, seed=1, xla=False, train_batch_size=256)
    result = tfrl.train(config, run_dir=tmp_path, stop_steps=12_000)
    moves = {"a": [7, 5, 4], "b": [5, 2]}
    with tfrl.restore(tmp_path) as algo:
        taken = [algo.policy[x].act(stones)[0] + 1 for x in moves for stones in (moves[x][::2])]
        assert taken == [1, 1, 2]
        assert algo.loop.league.rating == result["self_play/rating"] > 1250
        assert len(algo.loop.league.copies) == result["self_play/pool_size"] > 4


def test_a_team_of_a_continuous_and_a_discrete_agent_gets_the_whole_recipe():
    class Mixed(Signal):
        def action_space(self, agent):
            return spaces.Box(0, 1) if agent == "speaker" else spaces.Discrete(2)

        def step(self, actions):
            return super().step(actions | {"speaker": round(float(actions["speaker"][0]))})

    with tiny(model="gru", env=lambda _: Mixed(), central_critic=False).build() as algo:
        assert {
            "learner/speaker/reward_loss",
            "learner/listener/horizon/late",
        } <= algo.train().keys()

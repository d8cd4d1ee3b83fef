"""Through Ray and Tune: the start of RLlib's own learning tests, search, and checkpoints."""

import sys

import pytest

import tfrl
from tfrl.compat import rllib

pytestmark = pytest.mark.slow


def start_ray():
    from tfrl.cluster.ray_hosts import start_locally

    start_locally(3, shows_output=True)


@pytest.fixture(scope="module")
def tune():
    """One Ray for all. What is registered must be there again for the next."""
    import ray

    tune = pytest.importorskip("ray.tune")
    start_ray()
    rllib.register_with_tune()
    rllib.register_env("stateless", lambda config: rllib.StatelessCartPole())
    yield tune
    ray.shutdown()
    assert tune.registry.get_trainable_cls("PG").algo == "pg"
    assert "ray.rllib" not in sys.modules


@pytest.mark.thorough
def test_ppo_with_gtrxl_at_rllibs_settings(tune, tmp_path):
    from examples.rllib import ppo_gtrxl

    result = ppo_gtrxl.train(100, str(tmp_path), steps=20_000)
    assert result["episode_reward_mean"] >= 30  # A random policy scores 22.


@pytest.mark.thorough
def test_a2c_with_the_dnc_at_rllibs_settings(tune, tmp_path):
    from examples.rllib import a2c_dnc

    result = a2c_dnc.train(100, str(tmp_path), steps=1)
    assert result["learner/grad_norm"] > 0 and result["num_healthy_workers"] == 1


@pytest.mark.thorough
def test_a_search_stops_early_and_its_checkpoints_go_on(tune, tmp_path):
    config = rllib.PGConfig().environment("stateless").rollouts(num_envs_per_worker=10)
    config.training(lr=tune.grid_search([0.0, 0.01]), compile=False, model={"fcnet_hiddens": [4]})

    def stop(trial, result):
        rate = result["learners"]["default_policy"]["default_optimizer_learning_rate"]
        return result["training_iteration"] >= (3 if rate else 1)

    options = {"storage_path": str(tmp_path), "verbose": 0}
    options |= {"reuse_actors": True, "max_concurrent_trials": 1}  # One process for both.
    trials = tune.run("PG", config=config, stop=stop, checkpoint_at_end=True, **options).trials
    assert [trial.last_result["training_iteration"] for trial in trials] == [1, 3]

    saved, before = trials[1].checkpoint.path, trials[1].last_result["timesteps_total"]
    assert tfrl.evaluate(saved, 1)["episode_len_mean"] > 5
    tune.register_env("from_tune", lambda config: rllib.StatelessCartPole())
    config.environment("from_tune").training(lr=0.5)
    trial = tune.registry.get_trainable_cls("PG")(config.to_dict())  # Here, to save a process.
    trial.restore(saved)
    result = trial.train()
    trial.export_model(["model"], str(tmp_path))
    trial.stop()
    assert (tmp_path / "model/1/saved_model.pb").exists()
    assert (result["training_iteration"], result["learner/lr"]) == (4, 0.5)
    assert before < result["timesteps_total"] <= before + 200


def test_a_bad_key_fails_before_a_trial_starts(tune, tmp_path):
    with pytest.raises(tfrl.ConfigError, match="num_sgd_iter"):
        tune.run("PPO", config={"num_sgd_itr": 1}, storage_path=str(tmp_path), verbose=0)


@pytest.mark.parametrize("version", ["2.49.2", "2.62.0", "3.0.0.dev0"])
def test_an_untested_tune_is_refused(tune, monkeypatch, version):
    monkeypatch.setattr("ray.__version__", version)
    with pytest.raises(tfrl.ConfigError, match=f"this is {version}"):
        rllib.register_with_tune()

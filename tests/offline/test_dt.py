import functools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import tfrl
from tests.offline.tasks import NO_DROPOUT, SMALL, Match, mixed_matches, random_log
from tfrl.datasets import training_data
from tfrl.datasets.sampling import WindowSampler
from tfrl.models.decision_transformer import Dropout
from tfrl.training import setup

ACTIONS = {"box": spaces.Box(-2, 3, (2,)), "discrete": spaces.Discrete(3)}
COEFFICIENTS = ("loss_coef_actions", "loss_coef_obs", "loss_coef_returns_to_go")


def build(data, **settings):
    """With random weights throughout: the heads and the step embedding start at zero."""
    settings = SMALL | NO_DROPOUT | {"train_batch_size": 64, "compile": False} | settings
    algo = tfrl.DTConfig(data=data, seed=0, holdout=0, **settings).build()
    random = np.random.default_rng(0)
    for variable in algo.network.trainable_variables:
        variable.assign_add(random.normal(0, 0.1, variable.shape))
    return algo


@functools.cache
def shared(kind):
    return build(random_log(ACTIONS[kind]), **dict.fromkeys(COEFFICIENTS, 1))


def scored(algo, batch):
    return algo.learner.evaluate(batch, 0).metrics["loss"]


def windows(algo, number=0):
    steps = algo.source.steps
    return WindowSampler(steps, np.arange(5), (4, 16), 0).sample(number)


def scrambled(batch, where):
    """`batch` with other values at the `[K, B]` positions `where`."""

    def change(x, new):
        return np.where(where.reshape(*where.shape, *[1] * (x.ndim - 2)), new, x).astype(x.dtype)

    rows = batch.rows
    obs, action = change(rows.obs[0], 0.9), change(rows.action, (rows.action + 1) % 3)
    rows = rows._replace(obs=(obs,), action=action, reward=change(rows.reward, 9))
    return batch._replace(rows=rows, returns_to_go=change(batch.returns_to_go, -1))


def outputs(algo, batch):
    batch = algo.learner.prepare(tf.nest.map_structure(tf.constant, batch), {})
    policy = algo.learner.forward(algo.learner.model, batch).policy
    return (policy.mean if hasattr(policy, "mean") else policy.logits[..., 0, :]).numpy()


@pytest.mark.parametrize("kind", ACTIONS)
def test_the_loss_sees_real_positions_only(kind):
    algo = shared(kind)
    batch, score = windows(algo), functools.partial(scored, algo)
    padded = batch.t < 0
    other = scrambled(batch, padded)._replace(t=np.where(padded, -7, batch.t).astype(np.int32))
    assert padded.any()
    assert score(other) == pytest.approx(score(batch), rel=1e-6)
    assert score(windows(algo, 1)) != pytest.approx(score(batch), rel=1e-3)


def test_the_loss_is_the_mean_squared_error_over_real_positions():
    algo = build(random_log(ACTIONS["box"]))
    batch = windows(algo)
    errors = np.square(outputs(algo, batch) - (batch.rows.action - 0.5) / 2.5).sum(-1)
    assert scored(algo, batch) == pytest.approx(errors[batch.t >= 0].mean(), rel=1e-5)


@pytest.mark.parametrize("kind", ACTIONS)
@pytest.mark.parametrize("name", COEFFICIENTS)
def test_each_coefficient_scales_its_own_loss(kind, name):
    algo = shared(kind)
    config, losses = algo.learner.config, []
    for value in (1, 10):
        algo.learner.config = config.replace(**dict.fromkeys(COEFFICIENTS, 0) | {name: value})
        losses.append(scored(algo, windows(algo)))
    algo.learner.config = config
    assert losses[0] > 0
    assert losses[1] == pytest.approx(10 * losses[0], rel=1e-5)


@pytest.mark.parametrize("kind", ACTIONS)
def test_an_action_depends_on_neither_its_own_token_nor_later_steps(kind):
    algo = shared(kind)
    batch = windows(algo)
    later, full = np.arange(4)[:, None].repeat(16, 1) > 1, batch.t[0] >= 0
    changed = scrambled(batch, later)
    changed.rows.action[1] = (changed.rows.action[1] + 1) % 3
    before, after = outputs(algo, batch)[:, full], outputs(algo, changed)[:, full]
    np.testing.assert_allclose(after[:2], before[:2], atol=1e-6)

    own_only = scrambled(batch, np.zeros_like(later))
    own_only.rows.action[1] = changed.rows.action[1]
    assert np.abs(outputs(algo, own_only)[2, full] - before[2]).max() > 1e-3


def act_through(policy, data, **options):
    """The actions for the last episode's steps, as if its own had been applied."""
    first, state, actions = data.starts[-1], None, []
    for row in range(first, data.steps):
        last = {"reward": data.rewards[row - 1], "prev_action": data.actions[row - 1]}
        action, state = policy.act(data.observations[row], state, **last, **options)
        actions.append(action)
    return np.array(actions)


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "length"), [("box", 4), ("discrete", 4), ("box", 1)])
def test_acting_equals_the_training_pass_even_past_the_horizon(kind, length):
    data = random_log(ACTIONS[kind])
    algo = build(data, max_seq_len=length)
    steps = algo.source.steps
    batch = WindowSampler(steps, np.array([4]), (length, 99), 0).sample(0)
    assert set(batch.t[-1]) == set(range(12))

    acted = act_through(algo.policy, data, target_return=data.returns[-1])[batch.t[-1]]

    trained = outputs(algo, batch)[-1]
    expected = np.clip(0.5 + 2.5 * trained, -2, 3) if kind == "box" else trained.argmax(-1)
    assert len(np.unique(acted)) > 1
    np.testing.assert_allclose(acted, expected, atol=1e-4)


def test_dropout_drops_its_share_and_differs_between_masks():
    drop, ones = Dropout(tf.constant(5)), tf.ones([200, 100])
    first, second = drop(ones, 0.25).numpy(), drop(ones, 0.25).numpy()
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.01)
    assert first.mean() == pytest.approx(1, abs=0.02)
    for other in second, np.roll(first, 1), np.roll(first, 1, 0):
        assert ((first == 0) & (other == 0)).mean() == pytest.approx(0.25**2, abs=0.01)


@pytest.mark.slow
def test_weight_decay_shrinks_dense_kernels_only_and_warm_up_scales_the_rate():
    settings = {"lr": 0.04, "warmup_updates": 4, "updates_per_iteration": 1}
    plain, decayed = (
        build(random_log(ACTIONS["box"]), weight_decay=decay, **settings) for decay in (0, 5)
    )
    assert plain.train()["learner/lr"] == decayed.train()["learner/lr"] == pytest.approx(0.01)
    for name, value in decayed.get_weights().items():
        factor = 0.95 if "/kernel" in name else 1
        np.testing.assert_allclose(value, factor * plain.get_weights()[name], 1e-5, err_msg=name)


def test_defaults_come_from_the_data_and_a_far_target_draws_a_warning(caplog):
    data = random_log(ACTIONS["box"])
    algo = build(data, horizon=None)
    assert (algo.config.horizon, algo.config.target_return) == (12, data.returns.max())
    algo.policy.act(data.observations[0])
    assert "far outside" not in caplog.text
    for _ in range(2):
        algo.policy.act(data.observations[0], target_return=1000)
    assert caplog.text.count("`target_return` 1000 is far outside") == 1


@pytest.mark.slow
@pytest.mark.parametrize("resume", [False, True])
def test_going_on_with_other_data_keeps_the_model_and_widens_its_ranges(resume, tmp_path):
    def log(length, reward, reach):
        actions, rewards = np.linspace(-reach, reach, length), np.full(length, reward)
        return tfrl.Episodes.from_arrays(actions[:, None], actions, rewards, episode_length=length)

    path = build(log(3, -1, 0.75), horizon=None, num_layers=1, num_heads=4).save(tmp_path / "a")
    log(5, 10, 0.5).save(data := tmp_path / "better.npz")
    if resume:
        algo = tfrl.restore(path, data=str(data))
    else:
        algo = setup.start_from(path, tfrl.DTConfig(data=data, compile=False))
        assert algo.config.target_return == 50
    assert (algo.config.horizon, algo.config.num_heads) == (3, 4)
    assert algo.network.to_go_range.numpy().tolist() == [-3, 50]
    assert algo.network.return_range.numpy().tolist() == [-3, 50]


def test_unfinished_episodes_are_left_out_aloud(caplog):
    data = tfrl.Episodes.from_arrays(np.ones((4, 1)), [0, 1, 0, 1], np.ones(4), [1, 0, 0, 0])
    training_data.load(tfrl.BCConfig(data=data), None)
    assert "unfinished" not in caplog.text
    training_data.load(tfrl.DTConfig(data=data), None)
    for part in "1 of the 2 episodes", "75.0% of the steps", "`truncated`", "`episode_length`":
        assert part in caplog.text


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"embed_dim": 33}, "multiple of `num_heads`"),
        ({"model": "lstm"}, "its own memory"),
        ({"gamma": 0.9}, "not discounted"),
        ({"loss_coef_actions": 0}, "nothing to learn"),
        ({"data": 3}, "should be a path"),
        ({}, "--data=PATH"),
    ],
)
def test_settings_that_cannot_be_honoured_are_refused(settings, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        tfrl.DTConfig(**settings).build()


@pytest.mark.thorough
@pytest.mark.slow
def test_checkpoint_and_export_act_like_the_live_policy(tmp_path):
    data = random_log(ACTIONS["box"])
    algo = build(data, compile=True)
    live = act_through(algo.policy, data)
    loaded = [tfrl.load_policy(algo.save(tmp_path / "c")), tfrl.load_policy(algo.export(tmp_path))]
    for policy in loaded:
        np.testing.assert_allclose(act_through(policy, data), live, atol=1e-4)
    exported = loaded[1]
    assert np.abs(act_through(exported, data, target_return=data.returns.min()) - live).max() > 1e-3
    np.testing.assert_allclose(act_through(exported, data, explore=True), live, atol=1e-4)

    junk = np.full((2, exported.description.state_size), np.nan, np.float32)
    inputs = {"obs": data.observations[[data.starts[-1], 0]], "state": junk, "reward": junk[:, 0]}
    inputs |= {"is_first": np.ones(2, bool), "target_return": np.float32([data.returns.max(), 0])}
    np.testing.assert_allclose(exported.run("serving_default", inputs)["action"][0], live[0], 1e-4)


@pytest.mark.slow
def test_nested_spaces_masks_and_images_train_and_act():
    action_space = spaces.Dict(gear=spaces.Discrete(3, start=1), push=spaces.Box(0, 1, (2,)))
    parts = {"image": spaces.Box(0, 255, (8, 8, 1), np.uint8), "mode": spaces.Discrete(2)}
    log = random_log(action_space, observation_space=spaces.Dict(parts))
    mask = np.eye(3, dtype=bool)[log.actions["gear"] - 1]

    def masked(mask):
        obs = log.observations | {"action_mask": mask}
        return tfrl.Episodes.from_arrays(
            obs, log.actions, log.rewards, log.truncated, action_space=action_space
        )

    algo = build(masked(mask), updates_per_iteration=1, loss_coef_obs=1)
    assert np.isfinite(algo.train()["learner/loss"])
    for gear in range(3):
        obs = {
            "image": log.observations["image"][0],
            "mode": 1,
            "action_mask": np.arange(3) == gear,
        }
        action, _ = algo.policy.act(obs, explore=True)
        assert action["gear"] == gear + 1
        assert action in action_space
    with pytest.raises(tfrl.DataError, match=r"row 0.*forbids"):
        build(masked(~mask))


@pytest.mark.thorough
@pytest.mark.parametrize("env_config", [{"scale": 1}, {"scale": 1000, "shift": 500}])
def test_it_earns_the_return_that_it_is_asked_for_in_any_units(env_config):
    """The shifted task also has a constant feature. The same weights, asked for less, earn less."""
    scale, data = env_config["scale"], mixed_matches(**env_config)
    settings = {"train_batch_size": 128, "num_layers": 1, "lr": 3e-3, "updates_per_iteration": 500}
    config = tfrl.DTConfig(data=data, env=Match, env_config=env_config, seed=0, **SMALL | settings)
    with config.build() as algo:
        assert algo.train()["episode_reward_mean"] >= 5.7 * scale
        for asked in (0, 3, 6):
            score = tfrl.evaluate(algo.policy, 20, seed=0, target_return=asked * scale)
            assert score["episode_reward_mean"] / scale == pytest.approx(asked, abs=0.5)

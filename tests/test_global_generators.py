"""One seed gives one result, also where an environment uses `np.random` and `random`."""
# ruff: noqa: NPY002

import functools
import random

import gymnasium as gym
import numpy as np
import pytest

import tfrl
from tests.games import Signal
from tests.global_envs import KINDS, Global, draws
from tests.helpers import same_weights, tiny
from tfrl.base.global_random import Stream
from tfrl.envs.batch import LoopBatch, VectorBatch
from tfrl.envs.making import EnvContext, close_env, make_env, make_envs
from tfrl.envs.playing import play
from tfrl.envs.processes import ParallelBatch, Process
from tfrl.envs.recorded import RecordedBatch
from tfrl.specs.task import Task

TASK = Task(Global.observation_space, Global.action_space)


def maker(kind, indices, seed=1):
    contexts = [EnvContext({"kind": kind}, 0, i) for i in indices]
    return functools.partial(make_envs, Global, contexts, (), seed)


def rows(batch, count=24, between=lambda: None):
    """[T, B, 5]: the observations and the reward."""
    seen = []
    for _ in range(count):
        between()
        batch.step([np.ones(batch.size, np.int64)], range(batch.size))
        seen.append(np.column_stack([*batch.obs, batch.reward]))
    return np.array(seen)


def evaluate(kind):
    env = make_env(Global, EnvContext({"kind": kind}))
    played = play(lambda steps: [(random.randrange(2), 0)] * len(steps), [env], 7, 10)
    close_env(env)
    return played


def all_differ(seen):
    return len(np.unique(seen[..., :4])) == seen[..., :4].size


def test_a_stream_is_the_generators_themselves():
    own, numpy, python = Stream(), np.random.RandomState(3), random.Random(3)
    with own:
        np.random.seed(3)
        random.seed(3)
    for _ in range(700):  # Past the end of their 624 words.
        with Stream(1):
            draws()
        with own:
            assert (np.random.normal(), random.gauss()) == (numpy.normal(), python.gauss())


@pytest.mark.parametrize("kind", KINDS)
def test_a_seed_decides_every_episode_whatever_else_is_played(kind):
    alone = rows(LoopBatch(maker(kind, range(3))(), TASK, 5, ()))
    disturbed = LoopBatch(maker(kind, range(3))(), TASK, 5, ())
    np.testing.assert_equal(alone, rows(disturbed, between=lambda: (evaluate(kind), draws())))
    np.testing.assert_equal(alone[:, 2:], rows(LoopBatch(maker(kind, [2])(), TASK, 7, ())))
    assert all_differ(np.stack([alone, rows(LoopBatch(maker(kind, range(3))(), TASK, 8, ()))]))
    assert evaluate(kind) == evaluate(kind)


@pytest.mark.parametrize("how", ["wrapper", "function", "later"])
def test_noise_that_is_added_to_one_of_gymnasiums_own_repeats(how):
    def add_noise(env):
        step = env.step
        env.step = lambda action: (step(action)[0], np.random.random(), False, False, {})
        return env

    def run():
        env = gym.make("MountainCar-v0")
        if how == "wrapper":
            env = gym.wrappers.TransformReward(env, lambda _: np.random.random())
        if how == "function":
            add_noise(env.unwrapped)
        batch = LoopBatch([env], Task.of(env), 0, ())
        if how == "later":
            batch.foreach(add_noise)
        return rows(batch, 3)

    np.testing.assert_equal(run(), run())


@pytest.mark.parametrize(("kind", "count"), [("seeds", 1), ("seeds with None too", 7)])
def test_only_an_environment_that_needs_them_gets_further_seeds(kind, count):
    (env,), seeds = maker(kind, [0])(), []
    reset = env.reset
    env.reset = lambda seed=None: (seeds.append(seed), reset(seed=seed))[1]
    rows(LoopBatch([env], TASK, 0, ()))
    assert len(set(seeds) - {None}) == count


def test_each_copy_and_seed_is_made_differently():
    levels = [env.level for seed in (None, 0, 1) for env in maker("draws", range(3), seed)()]
    assert len(set(levels)) == 9


@pytest.mark.parametrize("kind", KINDS)
def test_the_scripts_own_numbers_are_left_alone(kind):
    def script(work):
        with Stream(1):
            first = np.random.normal(), random.gauss()  # Each keeps a spare.
            work()
            return first, draws(), random.gauss()

    def work():
        rows(batch := LoopBatch(maker(kind, range(2))(), TASK, 0, ()))
        batch.foreach(lambda env: env.reset(seed=3))
        with pytest.raises(TypeError):
            batch.foreach(lambda env: setattr(env, "level", None))
            rows(batch)
        evaluate(kind)

    assert script(work) == script(lambda: None)


@pytest.mark.parametrize("kind", KINDS)
def test_an_exact_resume_has_the_global_generators(kind):
    original = RecordedBatch(maker(kind, range(2))(), TASK, 0, ())
    for _ in range(5):
        copy = RecordedBatch(maker(kind, range(2))(), TASK, 99, ())
        copy.restore(original.snapshot())
        np.testing.assert_equal(rows(original, 5), rows(copy, 5))


def test_processes_change_no_draw():
    kinds = ["draws", *KINDS]
    contexts = [EnvContext({"kind": kind}, 0, i) for i, kind in enumerate(kinds)]
    first, rest = (
        functools.partial(make_envs, Global, x, ()) for x in (contexts[:1], contexts[1:])
    )
    process = Process(rest, len(KINDS))
    try:
        batches = (
            ParallelBatch(first(), [process], TASK, 3, ()),
            LoopBatch(first() + rest(), TASK, 3, ()),
        )
        for batch in batches:
            batch.foreach(lambda env: setattr(env, "level", np.random.random()))
        np.testing.assert_equal(*map(rows, batches))
    finally:
        process.close()


@pytest.mark.parametrize("cls", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_a_vector_repeats_and_its_copies_differ(cls):
    def run():
        env = make_env(lambda _: cls([Global] * 3), EnvContext())
        seen = rows(VectorBatch(env.vector, TASK, 0, ()), between=draws)
        close_env(env)
        return seen

    np.testing.assert_equal(seen := run(), run())
    assert all_differ(seen)


def test_evaluate_repeats():
    def returns(seed):
        return tfrl.evaluate(lambda _: np.random.randint(2), 4, env=Global, seed=seed)["returns"]

    assert returns(1) == returns(1) != returns(5)


def trained(**settings):
    with tiny("pg", env=Global, env_config={"kind": "seeds"}, **settings).build() as algo:
        for _ in range(3):
            algo.train()
        return algo.get_weights()


@pytest.mark.slow
def test_evaluation_changes_no_weight():
    assert same_weights(trained(), trained(evaluation_interval=1, evaluation_episodes=2))


class Luck(Signal):
    def step(self, actions):
        obs, rewards, *rest = super().step(actions)
        return obs, {agent: sum(draws()) for agent in rewards}, *rest


@pytest.mark.slow
def test_a_team_repeats():
    def returns(**settings):
        with tiny("pg", env=Luck, **settings).build() as algo:
            return [algo.train()["episode_reward_mean"] for _ in range(2)]

    assert returns() == returns(evaluation_interval=1, evaluation_episodes=1)


@pytest.mark.thorough
@pytest.mark.slow
def test_ray_workers_repeat():
    assert same_weights(trained(num_workers=2), trained(num_workers=2))


@pytest.mark.parametrize(
    "settings",
    [
        {"exact_resume": True},
        {},
        {"env": lambda _: gym.vector.SyncVectorEnv([Global] * 4)},
        pytest.param({"num_env_processes": 2}, marks=pytest.mark.thorough),
    ],
)
def test_training_goes_on_in_an_environment_that_was_lent(settings):
    def sampled(lend):
        with tiny("pg", **{"env": Global} | settings).build() as algo:
            algo.workers.gather(4)
            if lend:
                algo.workers.lend_env(lambda env: env.reset(seed=0))
            samples = [algo.workers.gather(4)[0] for _ in range(2)]
        assert {episode.length for x in samples for episode in x.episodes} == {3}
        return samples[0].pieces[0].fragment

    lent, kept = sampled(True), sampled(False)
    if settings.get("exact_resume"):
        np.testing.assert_equal(lent, kept)
    else:
        assert lent.is_last[0, 0] and lent.is_first[1, 0] and not kept.is_last[0, 0]
        is_vector = "env" in settings
        assert np.array_equal(lent.obs[0][:, 1:], kept.obs[0][:, 1:]) != is_vector

"""Real Ray, real processes and real failures."""

import functools
import os
import re
import signal
import subprocess
import threading
import time

import gymnasium as gym
import psutil
import pytest
import ray
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.cluster_utils import Cluster

import tfrl
from tests.games import Shifts
from tests.helpers import Faulty, Toy, Traced, same_weights, shake, tiny, train_until_update
from tests.sampling import sampled
from tfrl.cluster.hosts import LocalHosts
from tfrl.cluster.ray_hosts import RayHosts, start_locally
from tfrl.cluster.ray_private import private_settings
from tfrl.learning.batch import unroll
from tfrl.models.recurrent import GRU

pytestmark = pytest.mark.slow

APEX = {"learning_starts": 1000, "target_network_update_freq": 100, "min_iter_time_s": 1}
SOURCES = {  # One algorithm for each way of moving data.
    "pg": {"sample_async": True},
    "a3c": {},
    "impala": {},
    "dqn": {"timesteps_per_iteration": 1},
    "apex": APEX | {"timesteps_per_iteration": 1000, "num_replay_buffer_shards": 1},
}


def faulty(name="a2c", workers=2, settings=None, **env_config):
    return tiny(name, env=Faulty, env_config=env_config, num_workers=workers, **settings or {})


def train_until(algo, condition):
    """Trains until `condition(result)`, and checks that no counter falls on the way."""
    results, deadline = [algo.train()], time.monotonic() + 180
    while not condition(results[-1]):
        assert time.monotonic() < deadline, results[-1]
        results.append(algo.train())
    for key in ("timesteps_total", "episodes_total", "num_worker_restarts"):
        assert [r[key] for r in results] == sorted(r[key] for r in results)
    return results[-1]


def recovered(workers, restarts=1):
    return lambda r: (r["num_healthy_workers"], r["num_worker_restarts"]) == (workers, restarts)


@pytest.fixture
def in_this_process(monkeypatch):
    """What follows an exception does not depend on Ray, whose workers take 10 s each to start."""
    monkeypatch.setattr("tfrl.rollout.workers.make_hosts", lambda config: LocalHosts())


@pytest.mark.parametrize("name", SOURCES)
def test_training_goes_on_with_one_worker_and_raises_with_none(in_this_process, name):
    settings = SOURCES[name] | {"ignore_worker_failures": True, "max_worker_retries": 1}
    with faulty(name, 2, settings, bad_indices=[1]).build() as algo:
        result = algo.train()
        assert result["num_healthy_workers"] == 1 and result["timesteps_total"] > 0
        # Now as with bad_indices=[1, 2], without paying for two more processes.
        algo.foreach_env(lambda env: setattr(env, "is_bad", True))
        with pytest.raises(tfrl.WorkerError, match=r"Every worker has failed.*simulator broke"):
            train_until(algo, lambda result: False)


def test_workers_that_are_all_bad_from_the_start_raise(in_this_process):
    settings = {"ignore_worker_failures": True, "max_worker_retries": 1}
    config = faulty("impala", 1, settings, bad_indices=[1])
    with config.build() as algo, pytest.raises(tfrl.WorkerError, match="1 retries"):
        algo.train()


def test_a_constructor_that_fails_is_retried_while_the_rest_train(in_this_process, caplog):
    config = faulty("pg", 2, {"ignore_worker_failures": True}, bad_indices=[1], fault="constructor")
    with config.build() as algo:
        result = train_until(algo, lambda r: r["num_worker_restarts"] >= 1)
    assert result["num_healthy_workers"] == 1 and "no licence for the simulator" in caplog.text


class TestOnTheUsersRay:
    @pytest.fixture(autouse=True, scope="class")
    @classmethod
    def users_ray(cls):
        start_locally(4, shows_output=True)
        yield
        assert ray.is_initialized(), "tfrl stopped a Ray that it did not start"
        ray.shutdown()

    def test_a_slow_simulator_is_waited_for_and_an_error_comes_with_its_traceback(self):
        sizes = {"rollout_fragment_length": 20, "train_batch_size": 20, "num_envs_per_worker": 1}
        config = faulty(
            "a2c", 1, sizes | {"worker_timeout_s": 2, "xla": True}, sleep=0.2, length=99
        )
        with config.build() as algo:
            result = algo.train()
            assert recovered(1, restarts=0)(result) and result["timesteps_total"] == 20
            algo.foreach_env(lambda env: setattr(env, "is_bad", True))
            with pytest.raises(tfrl.WorkerError) as caught:
                algo.train()
        assert str(caught.value).startswith("Worker 1 failed: RuntimeError: the simulator broke")
        assert 'helpers.py", line' in str(caught.value)

    def test_a_lost_worker_is_replaced_as_it_was_but_with_new_seeds(self):
        def spoil(env, fault):
            env.is_bad, env.config["fault"] = True, fault

        with faulty("ppo", 1, {"worker_timeout_s": 2, "learner": Traced}).build() as algo:
            algo.train()
            algo.foreach_env(lambda env: setattr(env, "level", 7))
            for restarts, fault in enumerate(["abort", "hang", "freeze"], 1):
                shake(algo)
                pid = algo.foreach_env(lambda env: os.getpid(), remember=False)[0]
                seeds = algo.foreach_env(lambda env: env.seeds[0], remember=False)
                if fault == "freeze":
                    os.kill(pid, signal.SIGSTOP)
                else:
                    algo.foreach_env(functools.partial(spoil, fault=fault), remember=False)
                fragment = sampled(algo, 4)
                policy = unroll(algo.network, fragment)[0].policy
                assert policy.log_prob(fragment.action)[:-1].numpy() == pytest.approx(
                    fragment.log_prob[:-1], abs=1e-5
                )
                assert recovered(1, restarts)(algo.train()) and algo.learner.calls == 1
                assert algo.foreach_env(lambda env: env.level) == [7] * 4
                assert not set(seeds) & set(algo.foreach_env(lambda env: env.seeds[0]))
                assert not psutil.pid_exists(pid)

    def test_a_teams_worker_that_raises_and_then_dies_is_replaced(self):
        def fail(env, fault):
            env.fault = fault

        config = tiny("dqn", env=Shifts, num_workers=1, ignore_worker_failures=True)
        with config.build() as algo:
            for restarts, fault in enumerate([lambda: 1 / 0, os.abort], 1):
                algo.foreach_env(functools.partial(fail, fault=fault), remember=False)
                assert train_until(algo, recovered(1, restarts))["episode_reward_mean"] == 62
            agent, t = algo.source.replay.sample(500, 0).windows.obs[-1][:2].transpose(2, 0, 1)
        assert (agent[0] == agent[1]).all() and (t[0] + 1 == t[1]).all()

    def test_a_lost_replay_shard_is_replaced_and_learning_goes_on(self):
        with tiny("apex", num_workers=1).build() as algo:
            train_until_update(algo)
            ray.kill(algo.source.shards._slots[0].process.actor)
            train_until(algo, lambda r: r["num_shard_restarts"] == 1)
            enough = algo.learner.state["trained_rows"] + 2000  # More than was in flight.
            train_until(algo, lambda r: r["learner/trained_rows"] > enough)

    def test_registrations_reach_the_workers_and_a_run_resumes_exactly(self, tmp_path, caplog):
        class Local(GRU):
            pass

        def where(env):
            config, main = (
                env.unwrapped.config,
                threading.current_thread() is threading.main_thread(),
            )
            return (
                config.worker_index,
                config.vector_index,
                main,
                os.environ["CUDA_VISIBLE_DEVICES"],
            )

        gym.register("OnlyHere-v0", lambda context: Toy(context()), disable_env_checker=True)
        tfrl.register_env("mine", lambda c: gym.make("OnlyHere-v0", context=lambda: c))
        tfrl.register_model("local", Local)
        sizes = {"num_workers": 2, "num_envs_per_worker": 2, "train_batch_size": 15}
        with tiny("pg", "local", env="mine", exact_resume=True, **sizes).build() as algo:
            for _ in range(3):
                algo.train()
            assert algo.foreach_env(where) == [(w, v, True, "-1") for w in (1, 2) for v in (0, 1)]
            algo.save(tmp_path / "a")
            for _ in range(3):
                algo.train()
            weights = algo.get_weights()
        moved = (tmp_path / "a").rename(tmp_path / "b")
        with tfrl.restore(moved) as algo:
            for _ in range(3):
                algo.train()
            assert same_weights(algo.get_weights(), weights) and "not exact" not in caplog.text
        with tfrl.restore(moved, num_workers=0) as algo:
            assert algo.train()["training_iteration"] == 4 and "not exact" in caplog.text

    def test_a_cluster_without_the_cpus_says_what_it_lacks(self, caplog):
        hosts = RayHosts(None, 1, 9, 120, start_timeout=0.5)
        assert re.search(r"need 9 CPUs.* has \d available, of 4\. Waiting", caplog.text)
        process = hosts.spawn(is_light=False)
        with pytest.raises(tfrl.WorkerError, match=r"need 9 CPUs.*1 of them found no room.* has 4"):
            for _ in range(100):
                hosts.wait([hosts.call(process, "close")], 0.1)
        hosts.kill(process)
        hosts.close()


def test_tfrls_own_ray_is_private_and_nothing_outlives_stop(tmp_path):
    class Noted(Faulty):
        def close(self):
            (tmp_path / f"{self.config.worker_index}-{self.config.vector_index}").touch()

    def ends_a_simulator(env):
        with subprocess.Popen(["sleep", "5"]) as simulator:
            simulator.terminate()
        return simulator.returncode

    me, threads = psutil.Process(), set(threading.enumerate())
    others = set(me.children(recursive=True))
    with tiny("impala", env=Noted, num_workers=1, num_cpus_per_worker=64).build() as algo:
        algo.train()
        for process in set(me.children(recursive=True)) - others:
            process.terminate()  # As a scheduler does. Only the driver should act on it.
        assert recovered(1, restarts=0)([algo.train() for _ in range(20)][-1])
        assert algo.foreach_env(ends_a_simulator, remember=False)[0] == -signal.SIGTERM
        algo.foreach_env(lambda env: env.config.update(sleep=1))
        algo.workers.pool.submit(1, "sample", None, 4, 0)  # Busy for 20 s as it is stopped.
        started = set(me.children(recursive=True)) - others
        listening = [
            c.laddr.ip for p in started for c in p.net_connections() if c.status == "LISTEN"
        ]
        assert listening and all(ip.endswith("127.0.0.1") for ip in listening)
        assert not any("dashboard.py" in " ".join(process.cmdline()) for process in started)
    assert not ray.is_initialized() and set(threading.enumerate()) <= threads
    assert [p for p in started if p.is_running() and p.status() != psutil.STATUS_ZOMBIE] == []
    assert {path.name for path in tmp_path.iterdir()} == {"0-0", "1-0", "1-1", "1-2", "1-3"}


def test_a_ray_that_fails_to_start_is_cleared_away_and_tried_once_more(monkeypatch):
    left = []

    def init(*_, **__):
        left.append(psutil.Popen(["sleep", "60"]))
        raise Exception("The current node timed out")

    monkeypatch.setattr(ray, "init", init)
    with pytest.raises(tfrl.WorkerError, match=r"Ray did not start.*timed out"):
        tiny(num_workers=1).build()
    assert len(left) == 2 and not any(process.is_running() for process in left)


def test_a_ray_that_could_not_be_kept_private_is_not_started(monkeypatch):
    monkeypatch.setattr(ray, "__version__", "3.0.0.dev0")
    with pytest.raises(tfrl.ConfigError, match=r"Ray 3\.0\.0\.dev0 .* call ray\.init\(\) first"):
        tiny(num_workers=1).build()
    assert not ray.is_initialized()


def test_a_cluster_sees_the_demand_grows_and_then_loses_a_node(monkeypatch):
    wait, added, deadline = RayHosts.wait, [], time.monotonic() + 120

    def wait_beside_an_autoscaler(*args):  # Ray adds a node only from the main thread.
        if not added:
            assert time.monotonic() < deadline, "tfrl asked for nothing"
            demands = get_cluster_status(cluster.address).resource_demands.ray_task_actor_demand
            if any(x.bundle == {"CPU": 1} for demand in demands for x in demand.bundles_by_count):
                added.append(cluster.add_node(num_cpus=1))
        return wait(*args)

    monkeypatch.setattr(RayHosts, "wait", wait_beside_an_autoscaler)
    with private_settings():
        head = {"num_cpus": 1, "include_dashboard": False}
        try:
            cluster = Cluster(initialize_head=True, head_node_args=head)
        except RuntimeError:  # On a busy machine, Ray's own server now and then fails to come up.
            cluster = Cluster(initialize_head=True, head_node_args=head)
        try:
            with tiny("impala", num_workers=2, ray_address=cluster.address).build() as algo:
                train_until(algo, recovered(2, restarts=0))
                cluster.remove_node(added[0], allow_graceful=False)
                train_until(algo, recovered(1))
                cluster.add_node(num_cpus=1)
                train_until(algo, recovered(2))
        finally:
            cluster.shutdown()

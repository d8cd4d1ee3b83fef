"""Many episodes in one call, the decision log, rollback and metrics."""

import errno
import json
import shutil
import signal
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow.parquet
import pytest
import urllib3
from gymnasium import spaces
from prometheus_client.parser import text_string_to_metric_families

import tfrl
from tests.helpers import cli, start
from tests.serving import models
from tests.serving.conftest import add_version, own_server
from tests.serving.test_client import OBS, both, serves, wait_until
from tfrl.base import files
from tfrl.serving import decision_log
from tfrl.serving.client import Server
from tfrl.serving.export import export_network
from tfrl.serving.origin import Trained
from tfrl.specs.description import Description
from tfrl.specs.names import named
from tfrl.specs.task import Task


def counter(log=None, actions=None, obs=None):
    """A policy whose action is its episode's step, modulo 3, with a probability of a quarter."""
    task = Task(obs or spaces.Box(-9, 9, (2,)), actions or spaces.Discrete(3))
    sizes = {"state_size": 2, "noise_size": 1, "reads_reward": False, "extra_inputs": {}}

    def run(signature, inputs):
        step = np.where(inputs["is_first"], 0, inputs["state"][:, 1] + 1)
        action = (step % 3).reshape(-1, *task.action.fields[0].shape)
        outputs = {"action": action.astype(task.action.fields[0].dtype)}
        outputs["next_state"] = np.stack([step % 3, step], 1).astype("f4")
        return outputs | ({"log_prob": np.log(step * 0 + 0.25)} if signature == "sample" else {})

    policy = tfrl.Policy(Description(task=task, algo="ppo", **sizes), run)
    if log:
        policy.log_to(log)
    return policy


def play(policy, name, length=4, end=True, **options):
    """Step t of episode `name` sees [name, t], and earns 10 name + t."""
    state = reward = None
    for t in range(length):
        _, state = policy.act([name, t], state, reward=reward, **options)
        reward = 10 * name + t
    if end:
        policy.finish([name, length], state, reward, terminated=name % 2 == 0)
    return state


def flat(task, actions):
    return np.array([np.hstack([x.ravel() for x in task.action.flatten(a)]) for a in actions])


class TestBatches:
    @pytest.mark.parametrize("name", ["lstm", "dt", "mlp"])
    def test_a_batch_acts_as_single_calls_do(self, exported, name):
        export = exported(name)
        policy, envs = export.policy, [models.env_of(export.config) for _ in range(4)]
        obs = [env.reset(seed=i)[0] for i, env in enumerate(envs)]
        states, rewards, applied = [None] * 4, [None] * 4, [None] * 4
        for step in range(5):
            states[step % 4] = None
            rows = zip(obs, states, rewards, applied, strict=True)
            alone = [policy.act(o, s, reward=r, prev_action=a) for o, s, r, a in rows]
            actions, states = policy.act_batch(obs, states, rewards, prev_actions=applied)
            task = policy.description.task
            assert flat(task, actions) == pytest.approx(flat(task, [x[0] for x in alone]), abs=1e-4)
            assert np.array(states) == pytest.approx(np.array([x[1] for x in alone]), abs=1e-4)
            obs, rewards, *_ = zip(
                *(e.step(a) for e, a in zip(envs, actions, strict=True)), strict=True
            )
            applied = [actions[1], None, None, actions[0]]

    def test_named_columns_may_come_in_any_order_and_form(self):
        seen, policy = [], counter(obs=named(spaces.Box(-9, 9, (2,)), ["a", "b"]))
        policy.run = lambda *call, run=policy.run: seen.append(call[1]["obs"]) or run(*call)
        policy.act_batch([{"a": 1, "b": 2}, {"b": 4, "a": 3, "other": 0}], [None] * 2)
        policy.act_batch([{"b": 2, "a": 1}, [3, 4]], [None] * 2)
        assert np.array(seen).tolist() == [[[1, 2], [3, 4]]] * 2

    @pytest.mark.parametrize(
        ("arguments", "message"),
        [
            (([[0, 0], [0, np.nan]], [None, None]), "index 1 .* holds nan"),
            (([[0, 0], [0]], [None, None]), r"index 1 .* has shape \(1,\)"),
            (([[0, 0], [0, 0]], [[1], None]), "index 0 .*`state` has shape"),
            (([[0, 0], [0, 0]], [None]), "'observations': 2, 'states': 1"),
            (([[0, 0]], None), "`states` must be a list"),
            (({"a": [0]}, [None]), "`observations` must be a list"),
        ],
    )
    def test_a_bad_batch_is_refused_and_not_logged(self, tmp_path, arguments, message):
        with counter(tmp_path) as policy, pytest.raises(tfrl.DataError, match=message):
            policy.act_batch(*arguments)
        assert policy.act_batch([], []) == ([], []) and not list(tmp_path.iterdir())


class TestTheLog:
    def test_it_reads_back_as_what_happened(self, tmp_path):
        with counter(tmp_path) as policy:
            play(policy, 1)
            play(policy, 2, explore=True)
            play(policy, 3, end=False)
        data = tfrl.Episodes.load(tmp_path)
        assert data.observations.tolist() == [[x, t] for x in (1, 2, 3) for t in range(4)][:-1]
        assert data.actions.tolist() == [0, 1, 2, 0, 0, 1, 2, 0, 0, 1, 2]
        assert data.rewards.tolist() == [10, 11, 12, 13, 20, 21, 22, 23, 30, 31, 32]
        assert data.action_probs == pytest.approx([1] * 4 + [0.25] * 4 + [1] * 3)
        assert data.final_observations.tolist() == [[1, 4], [2, 4], [3, 3]]
        assert (data.truncated.nonzero()[0], data.terminated.nonzero()[0]) == ([3], [7])
        assert data.finished.tolist() == [True, True, False]
        assert pyarrow.parquet.read_table(tmp_path).num_rows == 14

    def test_it_has_the_action_that_was_applied_and_never_anothers_probability(self, tmp_path):
        with counter(tmp_path) as policy:
            _, state = policy.act([0, 0], explore=True)
            _, state = policy.act([0, 1], state, reward=0, prev_action=2, explore=True)
            _, state = policy.act([0, 2], state, reward=0, prev_action=1)
            policy.finish([0, 3], state, 0, True, prev_action=0, prev_prob=0.05)
            with pytest.raises(tfrl.DataError, match="`prev_prob` is 5"):
                policy.act([0, 3], state, prev_prob=5)
        data = tfrl.Episodes.load(tmp_path)
        assert data.actions.tolist() == [2, 1, 0]
        assert data.action_probs == pytest.approx([np.nan, 0.25, 0.05], nan_ok=True)

    def test_a_density_is_in_the_actions_units_and_versions_may_differ_in_bounds(self, tmp_path):
        for name, high in (1, 20), (2, 10):
            with counter(tmp_path, spaces.Box(0, high, (1,))) as policy:
                play(policy, name, 2, explore=True)
        data = tfrl.Episodes.load(tmp_path)
        assert data.action_probs == pytest.approx([0.025, 0.025, 0.05, 0.05])
        assert data.action_space == spaces.Box(0, 20, (1,))
        with counter(tmp_path) as policy:
            play(policy, 3)
        with pytest.raises(tfrl.DataError, match="other spaces"):
            tfrl.Episodes.load(tmp_path)

    def test_every_kind_of_space_comes_back(self, exported, tmp_path):
        export, seen, taken = exported("lstm"), [], []
        env, task = models.env_of(export.config), export.policy.description.task
        (obs, _), state, reward, ended = env.reset(seed=0), None, None, False
        with tfrl.load_policy(export.path, log=tmp_path) as policy:
            while not ended:
                action, state = policy.act(obs, state, reward=reward, explore=True)
                seen.append(task.obs.flatten(obs))
                taken.append(task.action.flatten(action))
                obs, reward, ended, *_ = env.step(action)
            policy.finish(obs, state, reward, True)
        data = tfrl.Episodes.load(tmp_path)
        pairs = (task.obs, data.observations, seen), (task.action, data.actions, taken)
        for layout, found, rows in pairs:
            for leaf, column in zip(
                layout.flatten(found, (12,)), zip(*rows, strict=True), strict=True
            ):
                assert np.array_equal(leaf, column)
        assert set(pyarrow.parquet.read_table(tmp_path)["version"].to_pylist()) == {1}

    def test_an_episode_may_pass_between_writers_through_json_and_repeat_a_call(self, tmp_path):
        with counter(tmp_path) as first, counter(tmp_path) as second:
            obs, state = np.zeros(2, "f4"), None
            for t, policy in enumerate([first, second, second, first]):
                policy.act([9, 9], state, reward=99) if t else None  # Its answer was lost.
                obs[1] = t
                state = json.loads(json.dumps(policy.act(obs, state, reward=t)[1].tolist()))
            second.finish([0, 4], state, 4, True)
        data = tfrl.Episodes.load(tmp_path)
        assert data.observations[:, 1].tolist() == [0, 1, 2, 3] and data.returns.tolist() == [10]

    def test_an_episode_with_a_part_missing_has_no_return(self, tmp_path, caplog):
        state = play(counter(), 2, end=False)  # Before there was a log.
        with counter(tmp_path) as policy:
            action, state = policy.act([2, 4], state, reward=1)
            policy.finish([2, 5], state, 1, True)
            play(policy, 4)
        data = tfrl.Episodes.load(tmp_path)
        assert action == 1 and data.steps == 5 and data.returns.tolist() == [166]
        assert "1 episodes lack their first steps" in caplog.text

    def test_a_step_without_a_reward_or_out_of_bounds_is_left_out(self, tmp_path, caplog):
        with counter(tmp_path, spaces.Box(0, 5, (1,))) as policy:
            play(policy, 1)
            state = play(policy, 2, 2, end=False)
            _, state = policy.act([2, 2], state)
            _, state = policy.act([2, 3], state, reward=1, prev_action=[50])
            with pytest.raises(tfrl.DataError, match="nan"):
                policy.finish([2, np.nan], state, 1, True)
            policy.finish([2, 4], state, 1, True)
        data = tfrl.Episodes.load(tmp_path)
        assert data.observations[4:, 1].tolist() == [0, 3] and data.returns.tolist() == [46]
        assert "2 decisions lack a reward" in caplog.text

    def test_a_memory_may_be_carried_into_the_next_episode(self, tmp_path):
        with counter(tmp_path) as policy:
            _, state = policy.act([1, 4], play(policy, 1), reward=13)
            policy.finish([1, 5], state, 7, False)
        assert tfrl.Episodes.load(tmp_path).returns.tolist() == [46, 7]

    def test_without_rewards_it_says_what_to_pass(self, tmp_path):
        with counter(tmp_path) as policy:
            policy.act([0, 0], policy.act([0, 0])[1])
        with pytest.raises(tfrl.DataError, match="Pass `reward=`"):
            tfrl.Episodes.load(tmp_path)

    def test_a_full_disk_warns_once_and_the_rows_wait(self, tmp_path, monkeypatch, caplog):
        def full(path):
            raise OSError(errno.ENOSPC, "No space left on device")

        with counter(tmp_path) as policy, monkeypatch.context() as patch:
            patch.setattr(files, "replacing", full)
            for name in range(3):
                play(policy, name)
                policy.close()
        assert caplog.text.count("No space left on device") == 1
        assert len(tfrl.Episodes.load(tmp_path)) == 3

    def test_a_disk_that_hangs_costs_bounded_memory(self, tmp_path, monkeypatch, caplog):
        release, policy = threading.Event(), counter(tmp_path)
        monkeypatch.setattr(decision_log, "_WAITING_BYTES", 200_000)
        monkeypatch.setattr(decision_log._File, "write", lambda _: release.wait())
        tracemalloc.start()
        try:
            play(policy, 1, 5000)
            assert tracemalloc.get_traced_memory()[0] < 1_000_000
        finally:
            tracemalloc.stop()
            release.set()
        assert caplog.text.count("does not keep up") == 1

    def test_a_file_grows_and_then_another_begins(self, tmp_path, monkeypatch):
        monkeypatch.setattr(decision_log, "_FILE_BYTES", 3000)
        monkeypatch.setattr(decision_log, "_EVERY_S", 600)
        policy, counts = counter(tmp_path), []
        for length in 5, 5, 50, 5:
            play(policy, 1, length)
            policy.close()
            counts.append(len(list(tmp_path.iterdir())))
        assert counts == [1, 1, 1, 2] and tfrl.Episodes.load(tmp_path).steps == 65

    def test_it_is_off_unless_asked_for_and_a_bad_place_is_refused(self, exported, tmp_path):
        play(policy := counter(), 1)
        assert policy.act([0, 0])[1].shape == (2,)
        (tmp_path / "file").touch()
        for log in tmp_path / "file/log", True, "":
            with pytest.raises(tfrl.ConfigError, match="`log`"):
                tfrl.load_policy(exported("mlp").path, log=log)

    @pytest.mark.slow
    def test_killed_and_forked_processes_share_a_folder(self, tmp_path):
        code = (
            "import multiprocessing, pathlib, time\n"
            "from tests.serving.test_production import counter, play\n"
            "play(policy := counter(pathlib.Path('log')), 1)\n"
            "def child(): play(policy, 2)\n"
            "(process := multiprocessing.get_context('fork').Process(target=child)).start()\n"
            "process.join(); print(flush=True)\n"
            "while True: play(policy, 3), time.sleep(0.01)"
        )
        with start("-c", code, cwd=tmp_path) as process:
            try:
                process.stdout.readline()
                wait_until(lambda: len(tfrl.Episodes.load(tmp_path / "log")) > 2)
            finally:
                process.send_signal(signal.SIGKILL)
        returns = tfrl.Episodes.load(tmp_path / "log").returns.tolist()
        assert returns[:3] == [46, 86, 126] and set(returns[2:]) == {126}


@pytest.fixture
def two(exported, tmp_path):
    """A directory with two versions of a model, and their local policies."""

    def make(name):
        each = [exported(name, seed=seed) for seed in (0, 1)]
        for number, export in enumerate(each, 1):
            add_version(export.path, tmp_path / "served", number)
        return tmp_path / "served", each[0].policy, each[1].policy

    return make


def own(state):
    return pytest.approx(state[:-6], abs=1e-5)


@pytest.mark.slow
class TestRollback:
    @both
    def test_one_batch_spans_versions_with_a_call_to_each(self, two, kind, monkeypatch):
        base, first, second = two("gtrxl")
        with own_server(base) as host:
            url, calls, predict = getattr(host, kind), [], Server.predict
            monkeypatch.setattr(Server, "predict", lambda *x: calls.append(x[1:3]) or predict(*x))
            policy = tfrl.load_policy(url)
            old, new = tfrl.load_policy(f"{url}/versions/1").act(OBS)[1], policy.act(OBS)[1]
            calls.clear()
            _, states = policy.act_batch([OBS] * 4, [new, old, None, old])
        assert [x[0] for x in calls if x[1] != "describe"] == [2, 1]
        expected = [(second, new[:-6]), (first, old[:-6]), (second, None), (first, old[:-6])]
        for state, (local, before) in zip(states, expected, strict=True):
            assert local.act(OBS, before)[1] == own(state)

    @pytest.mark.parametrize("name", ["gtrxl", "mlp"])
    def test_it_reaches_episodes_in_progress_and_can_be_undone(self, two, name, tmp_path, caplog):
        base, first, second = two(name)
        with own_server(base, num_versions=1) as host:
            policy = tfrl.load_policy(url := host.grpc_address, log=tmp_path / "log")
            _, bad = policy.act(OBS)
            tfrl.rollback(base, 1)
            wait_until(lambda: serves(url) == 1)
            action, state = policy.act(OBS, bad, reward=1)
            assert action == first.act(OBS)[0] and first.act(OBS)[1] == own(state[:-6])
            assert "Version 2 is no longer served" in caplog.text
            policy.finish(OBS, state, 1, True)
            tfrl.rollback(base, 2)
            wait_until(lambda: serves(url) == 2)
            state = tfrl.load_policy(url).act(OBS, bad[:-6])[1]
            assert second.act(OBS, bad[:-12])[1] == own(state)
        policy.close()
        assert pyarrow.parquet.read_table(tmp_path / "log")["version"].to_pylist() == [2, 1, 1]
        assert tfrl.Episodes.load(tmp_path / "log").returns.tolist() == [2]

    def test_a_site_that_slept_through_it_and_the_next_export_goes_on(self, two, exported):
        base, first, _ = two("gtrxl")
        with own_server(base) as host:
            policy, export = tfrl.load_policy(host.rest_address), exported("gtrxl")
            _, bad = policy.act(OBS)
            tfrl.rollback(base, 1)
            trained = Trained(None, {"tally": {"timesteps": 0}}, {}, {})
            assert export_network(export.network, export.config, base, trained=trained).name == "3"
            wait_until(lambda: serves(host.rest_address) == 3)
            assert first.act(OBS)[1] == own(policy.act(OBS, bad)[1])

    def test_a_client_waits_while_the_withdrawn_versions_go_one_by_one(self, two):
        base, first, _ = two("gtrxl")
        with own_server(base) as host:
            _, bad = (policy := tfrl.load_policy(url := host.grpc_address)).act(OBS)
            add_version(base / "2", base, 3)
            shutil.rmtree(base / "2")
            wait_until(lambda: serves(url) == 3 and not serves(f"{url}/versions/2"))
            threading.Timer(0.3, tfrl.rollback, [base, 1]).start()
            assert first.act(OBS)[1] == own(policy.act(OBS, bad)[1])

    def test_32_clients_across_an_export_and_a_rollback(self, two, tmp_path):
        base, *local = two("gtrxl")
        (base / "2").rename(tmp_path / "2")
        stop, seen = threading.Event(), [set() for _ in range(32)]

        def client(number):
            policy = tfrl.load_policy([host.rest_address, host.grpc_address][number % 2])
            rng, state, moves = np.random.default_rng(number), None, 0
            while not stop.is_set():
                obs = rng.normal(0, 0.05, 2).astype("f4")
                # Those on the new version stay in their episodes, which the rollback must reach.
                before = (
                    None
                    if state is None or (2 not in seen[number] and rng.random() < 0.3)
                    else state
                )
                state = policy.act(obs, before)[1]
                version, is_same = int(state[-3]), before is not None and before[-3] == state[-3]
                assert local[version - 1].act(obs, before[:-6] if is_same else None)[1] == own(
                    state
                )
                moves += before is not None and not is_same
                seen[number].add("moved" if moves else version)
            return moves

        with own_server(base) as host, ThreadPoolExecutor(32) as pool:
            clients = [pool.submit(client, number) for number in range(32)]

            def all_have(mark):
                wait_until(lambda: all(mark in x for x in seen) or any(x.done() for x in clients))

            try:
                all_have(1)
                (tmp_path / "2").rename(base / "2")
                all_have(2)
                tfrl.rollback(base, 1)
                all_have("moved")
            finally:
                stop.set()
        assert [x.result() for x in clients] == [1] * 32

    def test_the_command_lists_refuses_and_deletes_nothing(self, two):
        base, *_ = two("mlp")
        shutil.copytree(base / "1", base / "3")
        (base / "2/saved_model.pb").write_bytes(b"")
        for to, error in (7, r"no version 7.*\[1, 2, 3\]"), (2, "damaged"):
            with pytest.raises(tfrl.Error, match=error):
                tfrl.rollback(base, to)
        assert "Nothing was changed" in cli("rollback served", base.parent).stdout
        lines = cli("rollback served --to=1", base.parent).stdout.splitlines()
        assert [x.split()[1] for x in lines] == ["served", "withdrawn", "withdrawn"]
        assert [len(files.numbered(x)) for x in (base, base / ".withdrawn")] == [1, 2]


@pytest.mark.slow
def test_prometheus_counts_requests_and_decisions(exported):
    with own_server(exported("mlp").path.parent) as host:
        for url in host.rest_address, host.grpc_address:
            tfrl.load_policy(url).act_batch([OBS] * 5, [None] * 5)
        urllib3.request("POST", f"{host.rest_address}-secret:predict", json={"inputs": 0})
        root = host.rest_address.partition("/v1")[0]
        text = urllib3.request("GET", f"{root}/monitoring/prometheus/metrics").data.decode()
    samples = [x for family in text_string_to_metric_families(text) for x in family.samples]
    found = {(x.name, *x.labels.values()): x.value for x in samples}
    assert found["tfrl_decisions_total", "demo", "1"] == 10
    assert found["tfrl_requests_total", "demo", "grpc", "OK"] == 3
    assert found["tfrl_requests_total", "demo", "rest", "NOT_FOUND"] == 1
    assert found["tfrl_request_seconds_count", "demo", "rest"] == 4
    assert found["tfrl_version_available", "demo", "1"] == 1 and "secret" not in text

import functools
import json
import signal
from pathlib import Path

import numpy as np
import pytest

import tfrl
from tests.helpers import ROOT, Toy, cli, python, start, tiny
from tfrl.analysis import comparison, curves, symptoms
from tfrl.analysis.diagnosis import diagnose
from tfrl.analysis.progress import progress_of
from tfrl.configs import text
from tfrl.experiments import search, search_space
from tfrl.storage.run_directory import SEEDS, claiming


def write_run(path, results, **settings):
    path.mkdir(parents=True)
    rows = [
        {"training_iteration": i, "timesteps_total": 1000 * i} | x for i, x in enumerate(results, 1)
    ]
    (path / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (path / "config.yaml").write_text(text.dump({"algo": "ppo", **settings}))
    return path


def test_groups_have_the_mean_and_the_interval_of_their_seeds(tmp_path):
    scores = {"a": np.random.default_rng(0).normal(10, 2, 40), "b": [1, 3], "same-as-b": [2]}
    for name, each in scores.items():
        for seed, score in enumerate(each):
            results = [{"episode_reward_mean": x} for x in (-99, float(score))]
            write_run(tmp_path / name / str(seed), results, seed=seed, lr=0.1 if name == "a" else 1)
    a, b, single = comparison.compare([tmp_path / name for name in scores]).groups
    assert (Path(a.name).name, a.runs, a.settings, a.steps) == ("a", 40, {"lr": 0.1}, 2000)
    margin = 1.96 * scores["a"].std() / 40**0.5
    assert [a.low, a.high] == pytest.approx(scores["a"].mean() + np.array([-margin, margin]), 0.005)
    assert (b.mean, b.low, b.high, single.low) == (2, 1, 3, None)
    assert [group.runs for group in comparison.compare([tmp_path]).groups] == [40, 3]


def test_stored_policies_are_compared_and_unfinished_runs_and_missing_seeds_are_named(tmp_path):
    ended = {"episode_reward_mean": 9, "final/episode_reward_mean": 2}
    going = {"episode_reward_mean": 7}
    runs = {"a/seed-1": [going, going, ended], "a/seed-2": [ended, going], "b": [going] * 3}
    for name, results in runs.items():
        path = write_run(tmp_path / name, results, seed=name)
        (path / "limits.yaml").write_text("stop_steps: 3000")
    (tmp_path / "a" / SEEDS).write_text("seeds: [1, 2, 3]")
    found = comparison.compare([tmp_path / "a"])
    assert (found.metric, found.groups[0].scores) == ("final/episode_reward_mean", [2])
    assert [Path(x).name for x in found.unfinished + found.missing] == ["seed-2", "seed-3"]
    shown = cli("compare a b", tmp_path).stdout  # `b` ended without a final score.
    assert "7 to 9" in shown and "last returns in training" in shown
    assert "stopped early: a/seed-2\n" in shown and "not started: a/seed-3\n" in shown


def test_three_seeds_of_one_config_are_told_apart_one_time_in_twenty_at_most():
    pairs = np.random.default_rng(0).normal(size=(300, 2, 3))
    assert 0.01 < np.mean([comparison.differ(a, b) for a, b in pairs]) < 0.06
    assert np.mean([comparison.differ(a, b + 6) for a, b in pairs[:50]]) > 0.9


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ("lr=log:0:1", "above 0 for log"),
        ("lr=1e-3", "log:LOW:HIGH"),
        ("num_epochs=int:1:2.5", "int:LOW:HIGH"),
        ("gama=linear:0.5:1", "Did you mean 'gamma'"),
        ("gamma=linear:0.5:2", "`gamma` is 2"),
        ("num_epochs=linear:1:10", "use int:LOW:HIGH"),
        ("model.hidden=choice:64,64", "give each once"),
        ("train_batch_size=log:256:4096", "use int:LOW:HIGH"),
        ("entropy_coeff=choice:0,01,0,1", "as in 0.01"),
        ("entropy_coeff=choice:0,05", "as in 0.01"),
        ("env_config.size=choice:1,000,2,500", "and 1000"),
        ("seed=int:1:5", "is not searched"),
    ],
)
def test_a_range_that_cannot_work_is_refused(spec, message):
    with pytest.raises(tfrl.ConfigError, match=message):
        search_space.changed({}, [spec], {})


@pytest.mark.parametrize("algo", tfrl.configs.plain.CONFIGS)
def test_every_default_range_is_valid(algo):
    for model in ["mlp"] if algo == "dt" else tfrl.configs.models.MODELS:
        settings = {"algo": algo, "model": model} | (
            {"data": "x"} if algo in ("bc", "dt", "iql") else {}
        )
        space = search_space.default(tfrl.configs.plain.from_plain(settings))
        assert "lr" not in search_space.changed(space, ["lr=off"], settings)


def test_a_search_prunes_passes_over_crashes_resumes_and_ranks_by_fresh_seeds(tmp_path):
    """The score peaks at lr=1e-3. One trial crashes, and another is merely lucky."""
    record = {"settings": {"lr": 1e-6}, "space": {"lr": "log:1e-6:1"}, "limits": {}}
    jobs = []

    def drive(found, count):
        while not found.is_finished() and (count := count - 1) >= 0:
            name, job = found.ask()
            jobs.append((name, job["settings"]))
            score = -abs(np.log10(job["settings"]["lr"]) + 3) + 9 * (name == "trial-000")
            for stage in range(1, 6) if name != "trial-002" else ():
                if found.hear(name, {"stage": stage, "score": score}):
                    break
            found.end(name, name == "trial-002")

    drive(first := search.Search(tmp_path, record | {"count": 20, "seed": 5}, print), 8)
    cut_short = first.ask()
    drive(found := search.Search(tmp_path, search.stored(tmp_path), print), 99)
    assert jobs[0][1] == {"lr": 1e-6, "seed": 5} and jobs[8] == (
        cut_short[0],
        cut_short[1]["settings"],
    )
    assert len(jobs) == len(dict(jobs)) == 20 + 9
    assert {"finished", "failed", "pruned"} == {x.state for x in found.trials.values()}
    assert not {x["seed"] for _, x in jobs[:20]} & {x["seed"] for _, x in jobs[20:]}
    (best, scores), _, (lucky, _) = found.ranking()
    assert lucky.name == "trial-000" and min(scores) > -0.3 and 5e-4 < best.drawn["lr"] < 2e-3
    joint = pytest.importorskip("optuna").search_space.intersection_search_space
    assert list(joint(found._study.trials)) == list(joint(first._study.trials)) == ["lr"]


def test_a_search_fails_if_all_that_it_drew_failed_and_says_why(tmp_path):
    record = {"settings": {}, "space": {"minibatch_size": "int:5000:6000"}, "limits": {}}
    found = search.Search(tmp_path, record | {"count": 3, "seed": 0}, print)
    found.hear(name := found.ask()[0], {"stage": 5, "score": 1})
    found.end(name, False)
    while not found.is_finished():
        name, job = found.ask()
        search._train(job, functools.partial(found.hear, name))
        found.end(name, False)
    with pytest.raises(tfrl.Error, match=r"Every trial .* `minibatch_size`"):
        found.run()


def test_a_trial_ends_with_the_score_of_its_stored_policy(monkeypatch):
    def train(config, callback, **options):
        for steps in 4, 10:
            result = {"timesteps_total": steps, "time_total_s": 0, "episode_reward_mean": 9}
            callback(result)
        return result | {"final": 2}

    monkeypatch.setattr(search.run, "train", train)
    job, reports = {"settings": {}, "run_dir": "", "limits": {"stop_steps": 10}}, []
    search._train(job | {"score": "final"}, reports.append)
    assert [(x["stage"], x["score"]) for x in reports] == [(2, 9), (5, 2)]


PRUNING = """
import pathlib, time
from tfrl.cluster import trials

def work(job, report):
    try:
        report({"stage": 1})
        pathlib.Path("went on").touch()
    finally:
        time.sleep(job["seconds"])  # Tune itself waits for two.
        pathlib.Path(f"unwound {job['seconds']}").touch()

class Source:
    left = [1, 3]
    def ask(self): return str(self.left[-1]), {"seconds": self.left.pop()}
    def is_finished(self): return not self.left
    def hear(self, name, report): return True
    def end(self, name, has_crashed): print(name, has_crashed)

trials.run(work, Source(), [1], None)
"""


@pytest.mark.slow
def test_pruned_trials_unwind_at_their_own_pace(tmp_path):
    done = python("-c", PRUNING, cwd=tmp_path, env={"TFRL_CORES": "1"})
    assert done.stdout == "3 False\n1 False\n", done.stderr
    assert {path.name for path in tmp_path.iterdir()} == {"unwound 1", "unwound 3"}


def test_a_search_that_starts_over_resumes_no_earlier_trial(tmp_path, monkeypatch):
    monkeypatch.setattr(search.Search, "run", lambda self: None)
    record = {"settings": {}, "space": {}, "limits": {}, "count": 1, "seed": 0}
    (tmp_path / "search.json").touch()
    earlier = write_run(tmp_path / "trial-000", [])
    search.search(
        tmp_path, record | {"trials": [{"name": earlier.name, "seed": 0, "drawn": {}}]}, True, print
    )
    assert earlier.exists()
    search.search(tmp_path, record, True, print)
    assert not earlier.exists() and list(tmp_path.glob("unscored-*/trial-000/config.yaml"))


def test_a_directory_is_free_until_one_of_its_runs_has_started(tmp_path):
    (tmp_path / SEEDS).touch()
    with claiming(tmp_path, SEEDS, resume=False):
        write_run(tmp_path / "seed-1", [])
    with pytest.raises(tfrl.ConfigError, match="already holds runs"):
        claiming(tmp_path, SEEDS, resume=False)


def test_compare_shows_control_characters_as_text(tmp_path):
    for name in "a\x1b[2J", "b":
        write_run(tmp_path / name, [{"episode_reward_mean": 1}], env_config={"note": name})
    shown = cli("compare .", tmp_path).stdout
    assert shown.count(r"a\x1b[2J") == 3 and "\x1b" not in shown


@pytest.mark.thorough
def test_tune_runs_on_ray_and_leaves_a_config_to_train_with(tmp_path):
    (tmp_path / "my.yaml").write_text("env: CartPole-v1\ncompile: false\ntrain_batch_size: 512\n")
    command = "tune --config=my.yaml --algo=a2c --trials=1 --stop_steps=1 --run_dir=s"
    done = cli(command, tmp_path)
    assert done.returncode == 0, done.stderr
    assert "trial-000-repeat-3  finished" in done.stdout and "Traceback" not in done.stderr
    assert text.read(tmp_path / "s/best.yaml") == text.read(
        tmp_path / "s/trial-000/config.yaml"
    ) | {"seed": None}


@pytest.mark.thorough
@pytest.mark.slow
def test_seeds_outlive_a_failure_stop_together_and_resume_together(tmp_path):
    flags = "--env=CartPole-v1 --algo=a2c --set=compile=false --run_dir=b"
    (tmp_path / "b").mkdir()
    arguments = ["-m", "tfrl", "train", *flags.split(), "--seeds=1,2", "--stop_steps=1e9"]
    with start(*arguments, cwd=tmp_path, env={"TFRL_CORES": "1"}) as process:
        next(line for line in process.stdout if "steps" in line)
        process.send_signal(signal.SIGINT)
        assert "--seeds=1,2" in process.communicate()[0] and process.returncode == 130
    assert not (tmp_path / "b/seed-2").exists()
    (tmp_path / "b/seed-1/config.yaml").unlink()
    (tmp_path / "b/seed-1/checkpoints").rename(tmp_path / "saved")
    assert list((tmp_path / "saved").iterdir())

    done = cli("train --run_dir=b --resume --stop_steps=300", tmp_path)
    assert done.returncode == 1 and "error: Seed 1: " in done.stderr
    (run,) = curves.read_runs([tmp_path / "b/seed-2"])
    assert (run.settings["seed"], run.settings["algo"], len(run.results)) == (2, "a2c", 2)


@pytest.mark.parametrize(
    ("check", "settings", "faulty"),
    [
        (
            symptoms.no_reward,
            {},
            {"step_reward_mean": 0, "episode_reward_min": 0, "episode_reward_max": 0},
        ),
        (symptoms.updates_too_large, {}, {"learner/kl": 0.5}),
        (symptoms.updates_too_small, {"lr": 1e-4}, {"learner/kl": 1e-5}),
        (
            symptoms.value_explains_nothing,
            {},
            {"learner/explained_variance": 0, "episode_reward_mean": 1},
        ),
        (symptoms.slow_environment, {}, {"time_env_s": 0.9}),
    ],
)
def test_a_symptom_is_found_only_where_it_is(check, settings, faulty, tmp_path):
    usual = {"step_reward_mean": 1, "learner/kl": 0.01, "learner/explained_variance": 0.5}
    usual |= {"time_env_s": 0.3, "time_this_iter_s": 1, "timesteps_this_iter": 100}
    usual |= {"episodes_in_window": 100, "episode_len_mean": 20, "episode_reward_min": 0}
    healthy = [usual | {"episode_reward_mean": i, "episode_reward_max": 9 + i} for i in range(20)]
    for name, results in {"healthy": healthy, "faulty": [x | faulty for x in healthy]}.items():
        (run,) = curves.read_runs([write_run(tmp_path / name, results)])
        finding = check(run, tfrl.PPOConfig(**settings), progress_of(run))
        assert (finding and finding.code) == (check.__name__ if name == "faulty" else None)


def test_a_policy_that_was_not_played_is_not_called_sound(tmp_path):
    write_run(tmp_path / "run", [{"episode_reward_mean": 1}])
    assert [finding.code for finding in diagnose(tmp_path / "run")] == ["not_played"]


def test_a_policy_is_diagnosed_in_the_environment_that_is_given(tmp_path, monkeypatch):
    monkeypatch.setattr("tfrl.analysis.diagnosis._SECONDS", 0.1)
    tfrl.train(tiny("a2c", env=lambda _: Toy(), compile=False), run_dir=tmp_path, stop_steps=1)
    assert [finding.code for finding in diagnose(tmp_path)] == ["not_played"]
    assert diagnose(tmp_path, env="tests.helpers:Toy") == []
    with pytest.raises(tfrl.ConfigError, match="CartPole"):
        diagnose(tmp_path, env="CartPole-v1")


@pytest.mark.thorough
@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "codes"), [("tfrl/StatelessCartPole-v0", ["needs_memory"]), ("CartPole-v1", [])]
)
def test_a_hidden_velocity_is_diagnosed(env, codes, tmp_path):
    tfrl.train(tiny("a2c", env=env), run_dir=tmp_path, stop_steps=1)
    assert [finding.code for finding in diagnose(tmp_path)] == codes


@pytest.mark.thorough
def test_a_native_config_trains_in_a_users_own_tune_script(tmp_path):
    page = (ROOT / "docs/experiments.md").read_text()
    script = page.split("```python\n")[1].split("```")[0].replace("50_000", "1")
    script = script.replace("tune.Tuner(", "results = tune.Tuner(")
    (tmp_path / "script.py").write_text(
        script + "print([x.metrics['learner/lr'] for x in results])"
    )
    done = python("script.py", cwd=tmp_path)
    assert done.stdout.splitlines()[-1] == "[0.0001, 0.001]", done.stderr

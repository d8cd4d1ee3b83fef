"""Every release's files open with the same actions, and its documented names are still here."""

import json
import shutil

import numpy as np
import pytest

import tfrl
from tests.helpers import cli, train_until_update
from tests.promises import names, pictures, stored  # noqa: F401  Loading imports no encoder.
from tests.promises.stored import RELEASES, assert_acts_as_recorded, recorded
from tfrl.analysis import curves
from tfrl.compat import rllib
from tfrl.configs import plain, text
from tfrl.configs.base import RETIRED
from tfrl.experiments import search, seeds
from tfrl.learning.batch import unroll
from tfrl.serving.layout import MODEL_FILES
from tfrl.specs.fragment import Fragment
from tfrl.storage import checkpoint, migrations

NEWEST = RELEASES[-1]
each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda release: release.name)
since_0_2 = pytest.mark.parametrize("release", RELEASES[1:], ids=lambda release: release.name)
since_0_3 = pytest.mark.parametrize("release", RELEASES[2:], ids=lambda release: release.name)


# Each has its upgrade step in the changelog.
CHANGED = {f"tfrl {x} --explore: bool = False" for x in ("collect", "evaluate", "inspect")}
CHANGED |= {"tfrl.Policy.act(explore=False)", "tfrl.evaluate(explore=False)"}
REMOVED = (*RETIRED, "compat.rllib.learners.Joined", "rollout.ray_hosts")
UNSCALED = "0.1.0/checkpoints/dqn-mlp", "0.2.0/checkpoints/dqn-unscaled"
GROWN = {"learner/optimizer/momentum": 1e2, "learner/optimizer/velocity": 1e4}
CONVERTED = "dqn-mlp", "dqn-unscaled", "apex", "impala-unweighted", "ppo-halving", "rllib-joined"


def each_policy(prefix=""):
    found = [(r, path) for r in RELEASES for path in recorded(r) if path.startswith(prefix)]
    return pytest.mark.parametrize(
        ("release", "path"), found, ids=[f"{r.name}/{path}" for r, path in found]
    )


def test_this_version_has_been_recorded():
    assert (stored.ROOT / tfrl.__version__).is_dir(), "run python -m tests.promises.record"


@each_release
def test_no_public_name_signature_setting_or_flag_is_removed_or_changed(release):
    promised = set((release / stored.NAMES).read_text().splitlines())
    missing = promised - set(names.current()) - CHANGED
    assert sorted(line for line in missing if not any(x in line for x in REMOVED)) == []


@pytest.mark.parametrize(
    ("later", "keeps"),
    [
        (lambda a, b=1, new=0, *, c=2, more=3: 0, True),
        (lambda a, b=1, c=2: 0, True),
        (lambda a, b=1: 0, False),
        (lambda a, b=5, *, c=2: 0, False),
        (lambda a, new=0, b=1, *, c=2: 0, False),
        (lambda a, *, b=1, c=2: 0, False),
        (lambda a, b=1, *, c=2, needed: 0, False),
    ],
)
def test_a_signature_may_only_grow(later, keeps):
    promised = set(names.signature("f", lambda a, b=1, *, c=2: 0))
    assert (promised <= set(names.signature("f", later))) == keeps


@each_policy()
def test_a_stored_policy_takes_its_recorded_actions(release, path):
    assert_acts_as_recorded(stored.load(release, path), recorded(release)[path])


@pytest.mark.slow
@each_policy("checkpoints/")
def test_a_stored_checkpoint_is_restored_whole(release, path, monkeypatch, caplog):
    monkeypatch.chdir(release)  # Where its config finds the data.
    saved = checkpoint.read(path)
    with tfrl.restore(path) as algo:
        assert algo.stats.timesteps == saved.state["tally"]["timesteps"] > 0
        written = np.load(saved.arrays_file)
        for name in (x for x in written if x.startswith("learner/") and "optimizer/" in x):
            factor = GROWN.get(name, 1) if f"{release.name}/{path}" in UNSCALED else 1
            restored = algo.learner.variables[name.removeprefix("learner/")].numpy()
            np.testing.assert_array_equal(restored, written[name] * factor)
        if path.removeprefix("checkpoints/") in CONVERTED:
            assert np.isfinite(train_until_update(algo)["learner/loss"])
    assert "Replay starts empty" not in caplog.text and np.any(
        written["learner/optimizer/momentum"]
    )


@pytest.mark.slow
def test_q_values_that_were_stored_in_another_unit_stay_the_same(tmp_path):
    release = stored.ROOT / "0.2.0"
    expected = json.loads((release / "values.json").read_text())
    path = shutil.copytree(release / "checkpoints/dqn-unscaled", tmp_path / "copy")
    checkpoint.rewrite(path)  # Once it is in today's format, it must not be converted again.
    with tfrl.restore(path) as algo:
        rows = Fragment.zeros(algo.network.task, 2, 1, 1)._replace(
            obs=(np.float32(expected["obs"]),)
        )
        for name, network in {"network": algo.network, "target": algo.learner.target}.items():
            values = unroll(network, rows)[0].value * algo.network.reward_scale(algo.config.gamma)
            np.testing.assert_allclose(values, expected[name], rtol=1e-5)


@pytest.mark.slow
def test_an_rllib_checkpoint_that_names_a_joined_learner_goes_on():
    path = stored.ROOT / "0.1.0/checkpoints/rllib-joined"
    with rllib.Algorithm.from_checkpoint(path) as algo:
        algo.restore(path)
        assert algo.tfrl.config.learner is None and algo.iteration == 1
        assert_acts_as_recorded(algo.policy, recorded(path.parents[1])["checkpoints/rllib-joined"])


@pytest.mark.slow
@since_0_2
def test_stored_self_play_keeps_its_pool(release, caplog):
    with tfrl.restore(release / "self-play") as algo:
        assert algo.train()["self_play/pool_size"] == 3
    assert "new pool" not in caplog.text


@pytest.mark.slow
@each_release
def test_a_stored_run_resumes_and_its_results_keep_their_keys(release, tmp_path):
    run = shutil.copytree(release / "run", tmp_path / "run")
    before = curves.read_runs([run])[0].results
    tfrl.train(run_dir=run, resume=True, stop_steps=before[-1]["timesteps_total"] + 1)
    *kept, new = curves.read_runs([run])[0].results
    assert kept == before and new["training_iteration"] == len(before) + 1
    assert new.keys() >= before[-1].keys() - {"learner/lr_share"}  # See the changelog.


@pytest.mark.slow
@each_release
def test_a_stored_checkpoint_in_rllibs_layout_is_restored(release):
    algo = rllib.Algorithm.from_checkpoint(release / "rllib")
    try:
        assert algo.compute_single_action(np.ones(3), explore=False).shape == (1,)
    finally:
        algo.stop()


@pytest.mark.slow
@since_0_2
def test_a_stored_team_trains_on(release):
    with tfrl.restore(release / "team/checkpoint") as algo:
        result = algo.train()
    assert result["training_iteration"] == 2 and "learner/listener/loss" in result


@since_0_2
def test_stored_seeds_resume(release, tmp_path):
    shutil.copytree(release / "seeds", tmp_path / "seeds")
    assert cli("train --run_dir=seeds --resume --stop_steps=513", tmp_path).returncode == 0
    assert [len(run.results) for run in curves.read_runs([tmp_path / "seeds"])] == [2, 2]


@since_0_2
def test_a_stored_search_is_finished_and_keeps_its_scores(release):
    found = search.Search(release / "search", search.stored(release / "search"), print)
    [(best, scores)] = found.ranking()
    assert found.is_finished() and best.name == "trial-000" and len(scores) == 3


@each_release
def test_a_stored_config_keeps_every_value(release):
    values = text.read(release / "run/config.yaml")
    now = plain.to_plain(plain.from_plain(migrations.config(values)))
    values = {key: x for key, x in values.items() if key not in ("format_version", *RETIRED)}
    assert values.pop("model").items() <= now["model"].items() and values.items() <= now.items()


@each_release
def test_a_stored_data_set_reads_back_exactly(release):
    expected = json.loads((release / stored.DATA).with_suffix(".json").read_text())
    assert stored.columns(tfrl.Episodes.load(release / stored.DATA)) == expected


@since_0_3
def test_a_stored_decision_log_reads_back_exactly(release):
    expected = json.loads((release / f"{stored.DECISIONS}.json").read_text())
    assert stored.columns(tfrl.Episodes.load(release / stored.DECISIONS)) == expected


@pytest.mark.slow
@since_0_3
def test_a_stored_export_starts_a_new_run(release, tmp_path):
    config = tfrl.PPOConfig(env="tests.promises.stored:Mixed", critic_width=4, lr=0, xla=False)
    tfrl.train(config, run_dir=tmp_path, init_from=release / "exports/saved_model", stop_steps=1)
    assert_acts_as_recorded(tfrl.load_policy(tmp_path), recorded(release)["run"])


@pytest.mark.slow
@since_0_3
def test_a_stored_limit_keeps_its_price(release):
    path = release / "checkpoints/ppo-limits"
    with tfrl.restore(path) as algo:
        prices = algo.loop.state()["prices"]
    assert prices["wear"]["unit"] > 0 and prices == checkpoint.read(path).state["plan"]["prices"]


def from_the_future(file):
    if file.suffix == ".npz":
        arrays = dict(np.load(file))
        header = json.loads(str(arrays["tfrl"])) | {"format_version": 99}
        np.savez(file, **arrays | {"tfrl": json.dumps(header)})
    elif file.suffix == ".json":
        file.write_text(json.dumps(json.loads(file.read_text()) | {"format_version": 99}))
    else:
        file.write_text(text.dump(text.read(file) | {"format_version": 99}))


@pytest.mark.parametrize(
    ("path", "file", "opener"),
    [
        ("checkpoints/dt", "checkpoint.json", tfrl.load_policy),
        ("checkpoints/dt", "checkpoint.json", tfrl.restore),
        ("run", "checkpoint.json", lambda run: tfrl.train(run_dir=run, resume=True)),
        ("run", "config.yaml", lambda run: tfrl.train(run_dir=run, resume=True)),
        ("run", "config.yaml", lambda run: tfrl.train(tfrl.PPOConfig(), run_dir=run, resume=True)),
        ("run", "config.yaml", lambda run: curves.read_runs([run])),
        ("seeds", "seeds.yaml", seeds.stored),
        ("search", "search.json", search.stored),
        ("rllib", "rllib_config.yaml", rllib.Algorithm.from_checkpoint),
        *((f"exports/{x}", "tfrl.json", tfrl.load_policy) for x in MODEL_FILES),
        (".", stored.DATA, lambda folder: tfrl.Episodes.load(folder / stored.DATA)),
    ],
)
def test_a_future_format_is_refused_by_name(path, file, opener, tmp_path):
    copy = shutil.copytree(NEWEST / path, tmp_path / "later")
    from_the_future(next(copy.rglob(file)))
    with pytest.raises(tfrl.Error, match=r"later.* has format version 99.*Upgrade tfrl"):
        opener(copy)

"""What `tfrl train` makes of its flags, with the training itself left out."""

import shlex
from pathlib import Path

import pytest
from absl import flags

import tfrl
from tfrl.bin import common, settings, train
from tfrl.configs import plain, text

RLLIB = "run: PPO\nenv: CartPole-v1\nconfig: {num_rollout_workers: 0}\n"


@pytest.fixture
def parse(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "old.yaml").write_text(RLLIB)
    monkeypatch.setattr(train, "_point_to_diagnose", lambda runs: None)
    before = set(common.FLAGS)
    train.define_flags()
    flags.DEFINE_multi_string("import", [], "As every binary has.")

    def parse(line):
        common.FLAGS.unparse_flags()
        common.FLAGS(["train", *shlex.split(line)])

    yield parse
    common.FLAGS.unparse_flags()
    for name in set(common.FLAGS) - before:
        delattr(common.FLAGS, name)


@pytest.mark.parametrize(
    ("line", "fragment"),
    [
        ("", 4000),
        ("--num_workers=8", 500),
        ("--set=num_workers=2 --set=num_envs_per_worker=4", 500),
        ("--model=lstm", 20),
        ("--set=model.name=gru", 20),
    ],
)
def test_sizes_of_an_rllib_file_follow_the_flags(parse, line, fragment):
    parse(f"--config=old.yaml {line}")
    config = plain.from_plain(settings.from_flags({})[0])
    assert (config.batch_rows, config.rollout_fragment_length) == (4000, fragment)


def test_the_command_to_continue_keeps_the_limits_and_the_export(parse, monkeypatch, capsys):
    calls = []

    def interrupted(config, *, callback, resume, **options):
        calls.append((config, options, resume))
        Path("config.yaml").write_text(text.dump(plain.to_plain(config)))
        raise KeyboardInterrupt

    monkeypatch.setattr(tfrl, "train", interrupted)
    line = "--config=old.yaml --run_dir=. --stop_steps=1e6 --export_dir='my out' --set=lr=0.1"
    for _ in range(2):
        parse(line)
        with pytest.raises(KeyboardInterrupt):
            train.main()
        line = capsys.readouterr().out.partition("To continue: tfrl train ")[2]
    assert calls[1] == (*calls[0][:2], True)
    assert (calls[1][1]["stop_steps"], calls[1][1]["export_dir"]) == (1e6, "my out")


@pytest.mark.parametrize(
    ("line", "limits"), [("", (None, 90, 5)), ("--stop_steps=inf", (None, float("inf"), None))]
)
def test_a_resume_keeps_the_limits_unless_any_is_given(parse, monkeypatch, line, limits):
    seen = {}
    monkeypatch.setattr(tfrl, "train", lambda config, **options: seen.update(options) or {})
    Path("limits.yaml").write_text("stop_steps: 90\nstop_seconds: 5")
    parse(f"--run_dir=. --resume {line}")
    assert train.main() == 0
    assert tuple(map(seen.get, ("stop_return", "stop_steps", "stop_seconds"))) == limits


@pytest.mark.parametrize(
    ("line", "needed"),
    [
        ("--env=CartPole-v1", ""),
        ("--algo=bc --data=a.json", " --data=OTHER_LOGS"),
    ],
)
def test_the_command_to_evaluate_has_what_it_needs(parse, monkeypatch, capsys, line, needed):
    monkeypatch.setattr(tfrl, "train", lambda config, **options: {})
    parse(f"--run_dir=a {line}")
    assert train.main() == 0
    assert capsys.readouterr().out.endswith(f"Next: tfrl evaluate --policy=a{needed}\n")


def test_a_run_that_stopped_at_an_rllib_key_trains_no_further(parse):
    Path("old.yaml").write_text(f"{RLLIB}stop: {{training_iteration: 1}}".replace("PPO", "PG"))
    first = "--config=old.yaml --set=compile=false --set=train_batch_size=5"
    first += " --set=rollout_fragment_length=5"
    for line in (first, first, ""):
        parse(f"--run_dir=a --resume {line}")
        assert train.main() == 0
        assert len(Path("a/metrics.jsonl").read_text().splitlines()) == 1

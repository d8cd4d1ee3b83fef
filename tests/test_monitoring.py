"""Evaluation during training, the best checkpoint, and videos."""

import json

import numpy as np
import pytest
from gymnasium import spaces

import tfrl
from tests.helpers import Toy, cli, same_weights, tiny
from tfrl.specs.episode import EpisodeStats
from tfrl.storage import checkpoint
from tfrl.training import evaluator


def config(**settings):
    return tiny("pg", env=Toy, compile=False, **settings)


@pytest.mark.slow
def test_evaluation_has_its_own_environment_and_leaves_training_alone():
    own = {"env_config": {"length": 2, "reward": 1.0}, "info_metrics": ["t"]}
    evaluation = {"evaluation_interval": 2, "evaluation_env_config": {"length": 7}}
    with config(**own, **evaluation).build() as algo, config(**own).build() as plain:
        first, second = algo.train(), algo.train()
        plain.train(), plain.train()
        assert same_weights(algo.get_weights(), plain.get_weights())
    assert evaluator.SCORE not in first
    assert (second["episode_reward_mean"], second[evaluator.SCORE]) == (2, 7)
    assert second["evaluation/custom_metrics/t"] == 7


def test_an_episode_that_would_not_end_is_cut_off():
    endless = {"evaluation_env_config": {"length": 10**9, "reward": 1.0}}
    with config(evaluation_interval=1, evaluation_max_steps=3, **endless).build() as algo:
        assert algo.train()[evaluator.SCORE] == 3


def test_an_evaluation_environment_with_other_spaces_is_refused():
    other = {"evaluation_env_config": {"action": spaces.Discrete(3)}}
    with pytest.raises(tfrl.ConfigError, match="evaluation_env_config"):
        config(evaluation_interval=1, **other).build()


def test_the_best_checkpoint_is_kept_across_a_resume(tmp_path, monkeypatch):
    scores = iter([1, 5, 2, 4, 6])

    def run(self, count, seed, explore, max_steps, *info_metrics):
        return [EpisodeStats(next(scores) if info_metrics else 0, 1, {})] * count

    monkeypatch.setattr(evaluator.Evaluator, "run", run)

    def best_after(iteration):
        tfrl.train(
            config(evaluation_interval=1),
            run_dir=tmp_path,
            resume=True,
            callback=lambda result: result["training_iteration"] == iteration,
        )
        return checkpoint.read(tmp_path / "best").state["tally"]["iterations"]

    assert [best_after(3), best_after(4), best_after(5)] == [2, 2, 5]


class Drawn(Toy):
    """Draws the step's number as a shade of grey, if it was told to draw."""

    def render(self):
        return np.full((6, 8, 3), 40 * self.t, np.uint8) if self.render_mode else None


def test_a_gif_holds_every_frame_of_every_episode(tmp_path):
    image = pytest.importorskip("PIL.Image")
    path = tmp_path / "new/out.gif"
    tfrl.evaluate(lambda obs: 0, 2, env=Drawn, env_config={"length": 2}, video=path)
    with image.open(path) as gif:
        shades = [gif.seek(i) or gif.convert("L").getpixel((0, 0)) for i in range(gif.n_frames)]
    assert shades == [0, 40, 80] * 2


def test_an_mp4_holds_every_frame(tmp_path):
    ffmpeg = pytest.importorskip("imageio_ffmpeg")
    tfrl.evaluate(lambda obs: 0, 1, env=Drawn, env_config={"length": 4}, video=tmp_path / "a.mp4")
    assert ffmpeg.count_frames_and_secs(str(tmp_path / "a.mp4"))[0] == 5


@pytest.mark.parametrize(
    ("name", "message"), [("a.gif", "gave no picture"), ("a.avi", "ends in .gif or .mp4")]
)
def test_a_video_that_cannot_be_made_is_refused_and_spares_the_old_file(tmp_path, name, message):
    (tmp_path / name).write_text("old")
    with pytest.raises(tfrl.ConfigError, match=message):
        tfrl.evaluate(lambda obs: 0, 1, env="tfrl/Recall-v0", video=tmp_path / name)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.thorough
def test_from_the_command_line_the_best_checkpoint_is_filmed(tmp_path):
    pytest.importorskip("pygame")
    train = "train --env=tfrl/StatelessCartPole-v0 --stop_steps=1 --set=xla=false --run_dir=a"
    done = cli(f"{train} --set=evaluation_interval=1", tmp_path)
    assert "evaluation " in done.stdout and "a/best" in done.stdout, done.stderr
    done = cli("evaluate --policy=a/best --episodes=1 --video=a.gif --json", tmp_path)
    assert f"Wrote {json.loads(done.stdout)['episode_len_mean'] + 1:.0f} frames" in done.stderr
    assert (tmp_path / "a.gif").read_bytes().startswith(b"GIF8")

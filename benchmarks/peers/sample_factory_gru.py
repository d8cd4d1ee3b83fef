"""Sample Factory's synchronous PPO with a GRU on the stateless cart-pole, until it is stopped.

It ships no settings for this task; these are ours, in its fastest mode on two cores.
"""

import sys

from sample_factory.algo.runners.runner import AlgoObserver
from sample_factory.cfg import arguments
from sample_factory.envs.env_utils import register_env
from sample_factory.train import make_runner

from benchmarks import meter

SETTINGS = {
    "env": "metered",
    "device": "cpu",
    "serial_mode": True,
    "async_rl": False,
    "num_workers": 1,
    "worker_num_splits": 1,
    "num_envs_per_worker": 32,
    "rollout": 32,
    "recurrence": 32,
    "use_rnn": True,
    "rnn_size": 64,
    "batch_size": 256,
    "num_batches_per_epoch": 4,
    "num_epochs": 4,
    "learning_rate": 1e-3,
    "ppo_clip_ratio": 0.2,
    "reward_scale": 0.1,
    "decorrelate_envs_on_one_worker": False,
    "decorrelate_experience_max_seconds": 0,
}


class Begin(AlgoObserver):
    def on_start(self, runner):
        meter.log("begin")


if __name__ == "__main__":
    register_env("metered", meter.stateless)
    flags = [f"--{key}={value}" for key, value in SETTINGS.items()]
    flags += [f"--seed={sys.argv[1]}", "--train_dir=.", "--encoder_mlp_layers", "64", "64"]
    _, runner = make_runner(arguments.parse_full_cfg(arguments.parse_sf_args(flags)[0], flags))
    runner.register_observer(Begin())
    runner.init()
    runner.run()

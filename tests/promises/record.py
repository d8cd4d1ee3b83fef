"""Stores what this version promises: `python -m tests.promises.record [--replace]`.

`--replace` is for a version that is not released yet. A released one is never recorded again.
"""

import contextlib
import json
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

import keras
import numpy as np

import tfrl
from tests.helpers import ROOT, SMALL, cli, shake, tiny, train_until_update
from tests.offline.tasks import log_of
from tests.promises import names, stored
from tfrl.compat import rllib
from tfrl.serving.layout import MODEL_FILES

MIXED, RECALL = "tests.promises.stored:Mixed", "tfrl/Recall-v0"
PICTURES = "tests.promises.pictures"
STEPS, SECOND_EPISODE = 16, 11  # The first episode outlasts every window here.
LAYERS = {"hidden": [4], "use_prev_reward": True}
OFFLINE = {"data": stored.DATA, "seed": 0, "xla": False, "updates_per_iteration": 2}
OFFLINE |= {"train_batch_size": 8, "holdout": 0}
COLUMNS = {"obs": ["Stock", "Sky"], "action": "Order", "reward": "Margin", "episode": "Site"}
CRITIC = {"critic_width": 4}
SHAKES = {
    "sac-gru": 0.1,
    "ppo-lru-grid": 0.02,
    "ppo-encoder": 0.2,
    "ppo-keras": 0.2,
    "ppo-limits": 0.2,
    "sac-hindsight": 0.1,
}  # More would saturate their actions.
EXPERIMENT = (
    "--env=CartPole-v1 --algo=a2c --set=compile=false --set=model.hidden=[4] "
    "--set=train_batch_size=512 --stop_steps=1"
)


def configs():
    """One for each core, each head, and each kind of plan that keeps something of its own."""
    gtrxl = tfrl.GTrXLConfig(width=4, memory=3, **LAYERS)
    dnc = tfrl.DNCConfig(units=4, num_cells=3, cell_size=2, num_read_heads=1, **LAYERS)
    encoder = tfrl.MLPConfig(hidden=[4], encoder=f"{PICTURES}:Corners")
    replay = {"exact_resume": True, "replay_capacity": 80, "timesteps_per_iteration": 40}
    keras.utils.set_random_seed(0)
    own = tfrl.MLPConfig(encoder=keras.Sequential([keras.Input((3,)), keras.layers.Dense(4)]))
    return {
        "ppo-keras": tiny("ppo", own.replace(hidden=[4]), env="Pendulum-v1", **CRITIC),
        "ppo-limits": tiny(env="tests.promises.stored:Costly", constraints={"wear": 1}, **CRITIC),
        "sac-hindsight": tiny("sac", env="tests.promises.stored:Goal", replay_capacity=200),
        "iql-columns": tfrl.IQLConfig(
            model=tfrl.GRUConfig(units=4, head_hidden=[4], **LAYERS),
            critic_hidden=[4],
            rollout_fragment_length=4,
            **OFFLINE | {"data": "log.csv", "columns": COLUMNS},
        ),
        "ppo-gtrxl": tiny("ppo", gtrxl, env=MIXED, **CRITIC),
        "a2c-dnc": tiny("a2c", dnc, env=MIXED, **CRITIC),
        "dqn-mlp": tiny("dqn", tfrl.MLPConfig(hidden=[8], head_hidden=[8]), env=RECALL, **replay),
        "sac-gru": tiny(
            "sac", "gru", env="Pendulum-v1", checkpoint_replay=True, replay_capacity=200
        ),
        "ppo-lru-grid": tiny(
            "ppo", "lru", env="tests.promises.stored:Grid", exploration_bonus=True
        ),
        "ppo-encoder": tiny("ppo", encoder, env=f"{PICTURES}:Views", env_config={"planes": True}),
        "ppo-lru": tfrl.PPOConfig(env=RECALL, model=SMALL["lru"], seed=0, xla=False),
        "bc-lstm": tfrl.BCConfig(
            model=tfrl.LSTMConfig(units=4, **LAYERS), rollout_fragment_length=4, **OFFLINE
        ),
        "dt": tfrl.DTConfig(
            model={"hidden": [4]}, max_seq_len=3, embed_dim=4, num_layers=1, **OFFLINE
        ),
    }


def record(scratch):
    """Fills the working directory."""
    env = stored.Mixed()
    env.action_space.seed(0)

    def legal(seen, _):
        return env.action_space.sample({"gear": seen[-1]["action_mask"], "push": None})

    episodes = log_of(env, legal, 4).in_spaces(env.observation_space, env.action_space)
    episodes.save(stored.DATA)
    rows = (
        f"{i // 8},{i % 5 - 2.5},{('rain', 'sun')[i % 2]},{i % 7 / 2},{i % 3}" for i in range(32)
    )
    Path("log.csv").write_text("\n".join(["Site,Stock,Sky,Order,Margin", *rows, ""]))
    policies = {}
    for name, config in configs().items():
        with config.build() as algo:
            train_until_update(algo)
            shake(algo, SHAKES.get(name, 0.5))
            algo.save(f"checkpoints/{name}")
            policies[f"checkpoints/{name}"] = steps_of(algo.policy)

    with tiny("ppo", "gru", env="tests.promises.stored:Pair", **CRITIC).build() as algo:
        train_until_update(algo)
        shake(algo, 0.2)
        algo.save("team/checkpoint")
    tfrl.export("team/checkpoint", "team/export")
    for agent in "speaker", "listener":
        steps = steps_of(tfrl.load_policy("team/checkpoint", agent))
        policies |= {f"team/{kind}#{agent}": steps for kind in ("checkpoint", "export")}

    with tiny("ppo", env="tests.games:Volley", self_play=True, **CRITIC).build() as algo:
        for _ in range(9):
            algo.train()
        algo.save("self-play")

    for command in "train --seeds=1,2 --run_dir=seeds", "tune --trials=1 --run_dir=search":
        cli(f"{command} {EXPERIMENT}", Path.cwd()).check_returncode()

    config = tiny("ppo", tfrl.GRUConfig(units=4, **LAYERS), env=MIXED, keep_checkpoints=1, **CRITIC)
    with config.build() as algo:
        shake(algo, 0.5)
        algo.save(scratch)
    tfrl.train(config, run_dir="run", init_from=scratch, stop_steps=30)
    for path in [*Path().rglob("events.*"), *Path().rglob(".lock"), *Path().rglob("*.log")]:
        path.unlink()  # They name the host or its paths, and tfrl never reads them.
    policies["run"] = steps_of(tfrl.load_policy("run"))
    for format in MODEL_FILES:
        tfrl.export("run", f"exports/{format}", format)
        policies[f"exports/{format}"] = policies["run"]

    record_decisions(env)

    settings = {"env": "Pendulum-v1", "model": {"fcnet_hiddens": [4]}, "num_workers": 0, "seed": 0}
    algo = rllib.PGConfig.from_dict(settings).build()
    algo.save(scratch / "rllib")
    algo.stop()
    shutil.copytree(next((scratch / "rllib").rglob("rllib_config.yaml")).parent, "rllib")

    lines = (f"{json.dumps(path)}: {json.dumps(steps)}" for path, steps in policies.items())
    Path(stored.ACTIONS).write_text("{\n" + ",\n".join(lines) + "\n}\n")
    Path(stored.DATA).with_suffix(".json").write_text(json.dumps(stored.columns(episodes)) + "\n")
    Path(stored.NAMES).write_text("\n".join(names.current()) + "\n")


def record_decisions(env):
    with tfrl.load_policy("exports/saved_model", log=stored.DECISIONS) as policy:
        policy.seed(0)
        for seed in range(3):
            (obs, _), state, reward, ends = env.reset(seed=seed), None, None, ()
            while not any(ends):
                action, state = policy.act(obs, state, reward=reward, explore=True)
                obs, reward, *ends, _ = env.step(action)
            policy.finish(obs, state, reward, ends[0])
    columns = stored.columns(tfrl.Episodes.load(stored.DECISIONS))
    Path(f"{stored.DECISIONS}.json").write_text(json.dumps(columns) + "\n")


def steps_of(policy):
    """Random steps, with the actions that `policy` takes."""
    space, random, steps = policy.observation_space, np.random.default_rng(0), []
    env = stored.Mixed()
    env.reset(seed=0)
    space.seed(0)
    for t in range(STEPS):
        if space.shape is None and "action_mask" in space.spaces:
            obs = env.observe()
        else:
            obs = (
                random.normal(0, 0.1, space.shape) if space.dtype == np.float32 else space.sample()
            )
        step = {"is_first": t in (0, SECOND_EPISODE), "reward": round(random.normal(), 2)}
        steps.append(step | {"obs": stored.as_lists(space, obs)})
    actions = stored.replay(policy, steps)
    if len({json.dumps(action) for action in actions}) < 2:
        sys.exit(f"The policy for {space} always takes one action. Change its seed.")
    return [step | {"action": action} for step, action in zip(steps, actions, strict=True)]


def require_anonymous(folder):
    places = ROOT.resolve(), Path.home(), Path(sys.prefix), Path(tempfile.gettempdir())
    private = [f"{place}/" for place in places if place != place.parent]
    if len(host := socket.gethostname()) > 5:  # A shorter one turns up in weights by chance.
        private.append(host)
    pattern = re.compile("|".join(map(re.escape, private)).encode())
    for path in filter(Path.is_file, folder.rglob("*")):
        if found := pattern.search(str(path.relative_to(folder)).encode() + path.read_bytes()):
            sys.exit(f"{path.relative_to(folder)} holds {found[0]!r}, which is this machine's.")


def main():
    target = stored.ROOT.resolve() / tfrl.__version__
    if target.exists() and sys.argv[1:] != ["--replace"]:
        sys.exit(f"{target} exists. Raise the version or, if it is not released, give --replace.")
    with tempfile.TemporaryDirectory() as scratch:
        draft = Path(scratch, "draft")
        draft.mkdir()
        with contextlib.chdir(draft):
            record(Path(scratch, "start"))
        require_anonymous(draft)
        shutil.rmtree(target, ignore_errors=True)
        shutil.copytree(draft, target)
    size = sum(path.stat().st_size for path in target.rglob("*") if path.is_file())
    print(f"Recorded {size:,} bytes in {target}")


if __name__ == "__main__":
    main()

"""tfrl's side of each race, until it is stopped: `python -m benchmarks.entrants NAME SEED`."""

import sys

import tfrl
from benchmarks import meter

LIKE_SAMPLE_FACTORY = tfrl.PPOConfig(
    env=meter.stateless,
    model=tfrl.GRUConfig(hidden=[64, 64], activation="elu", units=64, use_prev_action=False),
    num_envs_per_worker=32,
    rollout_fragment_length=32,
    train_batch_size=1024,
    minibatch_size=256,
    num_epochs=4,
    lr=1e-3,
    separate_critic=False,
)
CONFIGS = {
    "defaults": tfrl.PPOConfig(env=meter.stateless, model="gtrxl"),
    "gru": LIKE_SAMPLE_FACTORY,
    "gru-graph": LIKE_SAMPLE_FACTORY.replace(env="tfrl/StatelessCartPoleGraph-v0"),
    "gtrxl": tfrl.PPOConfig(
        env=meter.stateless,
        model=tfrl.GTrXLConfig(hidden=[], memory=5, width=32, num_heads=1, use_prev_action=False),
        num_envs_per_worker=20,
        rollout_fragment_length=10,
        train_batch_size=4000,
        minibatch_size=128,
        num_epochs=5,
        lr=5e-5,
        kl_coeff=0.2,
    ),
    # RLlib's batch of 32 steps gives each of its five environments seven.
    "dnc": tfrl.A2CConfig(
        env=meter.stateless,
        model=tfrl.DNCConfig(hidden=[64, 64], num_cells=10, cell_size=8, num_read_heads=4),
        num_envs_per_worker=5,
        rollout_fragment_length=7,
        train_batch_size=35,
        lr=0.01,
    ),
    "impala": tfrl.IMPALAConfig(
        env=meter.whole,
        model=tfrl.MLPConfig(hidden=[256, 256]),
        num_workers=1,
        num_envs_per_worker=32,
        rollout_fragment_length=50,
        train_batch_size=1600,
        lr=5e-4,
        separate_critic=False,
    ),
    # One update of 64 for every two steps, with plain one-step targets and uniform replay.
    "dqn": tfrl.DQNConfig(
        env=meter.whole,
        model=tfrl.MLPConfig(hidden=[256, 256], activation="relu"),
        num_envs_per_worker=16,
        rollout_fragment_length=16,
        train_batch_size=64,
        training_intensity=32,
        n_step=1,
        double_q=False,
        dueling=False,
        prioritized_replay=False,
        lr=2.3e-3,
        target_network_update_freq=10,
    ),
}
CONFIGS["pong"] = tfrl.PPOConfig(
    env=meter.pong,
    num_env_processes=2,  # As it chooses for the game's id.
    num_envs_per_worker=8,
    train_batch_size=1024,
    minibatch_size=256,
    num_epochs=4,
)
CONFIGS["spread"] = tfrl.PPOConfig(
    env=meter.spread,
    model=tfrl.MLPConfig(hidden=[64, 64]),
    central_critic=False,
    agent_ids=False,
    critic_width=64,
    num_workers=2,
    num_envs_per_worker=8,
    train_batch_size=2048,
    minibatch_size=768,
    num_epochs=10,
)
CONFIGS["dqn-one"] = CONFIGS["dqn"].replace(num_envs_per_worker=1, rollout_fragment_length=256)
CONFIGS["sac"] = tfrl.SACConfig(
    env=meter.pendulum,
    model=tfrl.MLPConfig(hidden=[256, 256]),
    critic_hidden=[256, 256],
    train_batch_size=256,
    training_intensity=256,
)
CONFIGS["ppo"] = tfrl.PPOConfig(
    env=meter.whole,
    model=tfrl.MLPConfig(hidden=[64, 64]),
    critic_width=64,
    num_envs_per_worker=16,
    train_batch_size=2048,
    minibatch_size=256,
    num_epochs=10,
)
CONFIGS["graph"] = CONFIGS["ppo"].replace(
    env="tfrl/StatelessCartPoleGraph-v0",
    num_envs_per_worker=64,
    rollout_fragment_length=32,
    num_epochs=4,
)
CONFIGS["ppo-async"] = CONFIGS["ppo"].replace(sample_async=True)
CONFIGS["hopper"] = tfrl.PPOConfig(env="Hopper-v5")
CONFIGS["hopper-pool"] = CONFIGS["hopper"].replace(vector="envpool")

if __name__ == "__main__":
    name, steps = sys.argv[1], 0
    with CONFIGS[name].replace(seed=int(sys.argv[2])).build() as algo:
        algo.loop.wait_until_ready()
        meter.log("begin")
        while True:
            total = algo.train()["timesteps_total"]
            if isinstance(algo.config.env, str):  # It has no meter.
                meter.log("steps", total - steps)
                steps = total

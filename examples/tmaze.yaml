# The passive T-maze. For another length, make `model.memory` at least as long.
# tfrl train --config=examples/tmaze.yaml --stop_return=0.95 --stop_steps=4000000
algo: ppo
hold_noise: false
env: tfrl/TMazeGraph-v0
env_config: {length: 250}
gamma: 0.9
lambda_: 0.8
vf_loss_coeff: 0.1
entropy_coeff: 0.25  # Or the habit of walking right leaves no turn to try at the junction.
lr: 3.0e-3
num_envs_per_worker: 64
rollout_fragment_length: 64
train_batch_size: 4096
num_epochs: 2
model:
  name: gtrxl
  memory: 250
  width: 16
  hidden: [16]  # Bounds the cue and the junction, which are rare and so standardise to 10.
  gate_bias: 0
  use_episode_step: true  # Lets the value see the end coming.

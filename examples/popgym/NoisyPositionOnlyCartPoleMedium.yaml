# The memory must be a filter, and here it is the value that teaches it.
# tfrl train --config=examples/popgym/NoisyPositionOnlyCartPoleMedium.yaml --stop_steps=1500000
algo: ppo
hold_noise: false
num_envs_per_worker: 64
env: popgym:popgym-NoisyPositionOnlyCartPoleMedium-v0
gamma: 0.97
vf_loss_coeff: 2
entropy_coeff: [[0, 0.05], [1500000, 0]]
lr: [[0, 5.0e-3], [1500000, 0]]
rollout_fragment_length: 64
train_batch_size: 4096
minibatch_size: 512
model:
  name: gru
  units: 32
  hidden: []

# tfrl train --config=examples/ppo_stateless_pendulum.yaml --stop_return=-300
algo: ppo
hold_noise: false
separate_critic: false
num_epochs: 4
env: tfrl/StatelessPendulum-v0
model:
  name: gru
  head_hidden: [64]
gamma: 0.95
lr: 1e-3
num_envs_per_worker: 64
rollout_fragment_length: 32
train_batch_size: 4096
minibatch_size: 256

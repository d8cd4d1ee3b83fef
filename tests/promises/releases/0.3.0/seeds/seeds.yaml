format_version: 1
seeds: [1, 2]
limits:
  stop_steps: 1.0
settings:
  algo: a2c
  env: CartPole-v1
  compile: false
  model:
    hidden: [4]
  train_batch_size: 512
init_from: null

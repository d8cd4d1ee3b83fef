format_version: 2
config:
  gamma: 0.99
  grad_clip: null
  num_envs_per_worker: 1
  rollout_fragment_length: auto
  lr: 0.0004
  train_batch_size: 200
  model:
    fcnet_hiddens: [4]
  env_config: {}
  env: Pendulum-v1
  num_workers: 0
  seed: 0

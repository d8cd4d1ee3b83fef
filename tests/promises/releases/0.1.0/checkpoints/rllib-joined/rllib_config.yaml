format_version: 1
config:
  gamma: 0.99
  grad_clip: null
  num_envs_per_worker: 1
  rollout_fragment_length: auto
  lr: 5.0e-05
  lambda: 1.0
  clip_param: 0.3
  kl_coeff: 0.2
  kl_target: 0.01
  vf_loss_coeff: 1.0
  entropy_coeff: 0.0
  model:
    use_lstm: true
    lstm_cell_size: 2
    fcnet_hiddens: [4]
    max_seq_len: 4
  env_config: {}
  env: Pendulum-v1
  num_workers: 0
  seed: 0
  train_batch_size: 16
  sgd_minibatch_size: 8
  num_sgd_iter: 1
  xla: false

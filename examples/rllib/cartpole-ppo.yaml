# An RLlib experiment file: tfrl train --config=examples/rllib/cartpole-ppo.yaml
cartpole-ppo:
  env: CartPole-v1
  run: PPO
  stop:
    sampler_results/episode_reward_mean: 150
    timesteps_total: 200000
  config:
    framework: torch
    num_rollout_workers: 0
    num_envs_per_worker: 16
    lr: 0.0005
    lambda: 0.95
    num_sgd_iter: 6
    observation_filter: MeanStdFilter
    model:
      fcnet_hiddens: [64]

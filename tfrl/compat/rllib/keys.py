"""What becomes of each of RLlib's keys, from version 0.8 to 2.x. Nested keys are dotted."""

from typing import Any

ALGORITHMS = {
    "PG": "pg",
    "A2C": "a2c",
    "A3C": "a3c",
    "PPO": "ppo",
    "IMPALA": "impala",
    "DQN": "dqn",
    "APEX": "apex",
    "APEX_DQN": "apex",
    "SAC": "sac",
    "DT": "dt",
    "BC": "bc",
}

# Dicts whose entries are keys in their own right.
GROUPS = frozenset(
    {
        "evaluation_config",
        "exploration_config",
        "input_config",
        "model",
        "multiagent",
        "optimization",
        "optimization_config",
        "optimizer",
        "policy_model",
        "policy_model_config",
        "Q_model",
        "q_model_config",
        "replay_buffer_config",
    }
)

# The name used here -> RLlib's other names for it. Most are settings of tfrl, taken as they are.
_SPELLINGS = {
    "actor_lr": "optimization.actor_learning_rate optimization_config.actor_learning_rate",
    "critic_lr": "optimization.critic_learning_rate optimization_config.critic_learning_rate",
    "temperature_lr": "alpha_lr optimization.entropy_learning_rate "
    "optimization_config.entropy_learning_rate",
    "initial_temperature": "initial_alpha",
    "betas": "optimizer.betas",
    "callbacks": "callbacks_class",
    "checkpoint_replay": "store_buffer_in_checkpoints",
    "burn_in": "burn_in_len replay_buffer_config.replay_burn_in",
    "clip_pg_rho": "vtrace_clip_pg_rho_threshold",
    "clip_rho": "vtrace_clip_rho_threshold",
    "epsilon_timesteps": "exploration_config.epsilon_timesteps",
    "evaluation_env_config": "evaluation_config.env_config",
    "evaluation_episodes": "evaluation_duration evaluation_num_episodes",
    "final_epsilon": "exploration_config.final_epsilon exploration_final_eps",
    "framework": "framework_str",
    "grad_clip": "grad_norm_clipping",
    "grads_per_step": "optimizer.grads_per_step",
    "ignore_worker_failures": "ignore_env_runner_failures",
    "initial_epsilon": "exploration_config.initial_epsilon exploration_initial_eps",
    "input": "input_",
    "lambda_": "lambda",
    "learning_starts": "num_steps_sampled_before_learning_starts "
    "replay_buffer_config.learning_starts replay_buffer_config.min_size_for_sampling",
    "metrics_window": "metrics_num_episodes_for_smoothing metrics_smoothing_episodes",
    "min_iter_time_s": "min_time_s_per_iteration min_time_s_per_reporting",
    "min_train_timesteps_per_iteration": "min_train_timesteps_per_reporting",
    "minibatch_size": "sgd_minibatch_size _minibatch_size",
    "model.custom_model_config": "model.custom_options",
    "model.post_fcnet_hiddens": "model.head_fcnet_hiddens",
    "model.post_fcnet_activation": "model.head_fcnet_activation",
    "model.vf_share_layers": "vf_share_layers",
    "num_cpus_for_driver": "num_cpus_for_local_worker num_cpus_for_main_process",
    "num_cpus_per_worker": "num_cpus_per_env_runner",
    "num_envs_per_worker": "num_envs_per_env_runner",
    "num_epochs": "num_sgd_iter",
    "num_gpus_per_learner": "num_gpus_per_learner_worker",
    "num_learners": "num_learner_workers",
    "num_replay_buffer_shards": "optimizer.num_replay_buffer_shards",
    "num_workers": "num_rollout_workers num_env_runners",
    "policies": "multiagent.policies",
    "policies_to_train": "multiagent.policies_to_train",
    "policy_mapping_fn": "multiagent.policy_mapping_fn",
    "priority_alpha": "prioritized_replay_alpha replay_buffer_config.prioritized_replay_alpha "
    "replay_buffer_config.alpha",
    "priority_beta": "prioritized_replay_beta replay_buffer_config.prioritized_replay_beta "
    "replay_buffer_config.beta",
    "prioritized_replay": "replay_buffer_config.prioritized_replay",
    "recreate_failed_workers": "recreate_failed_env_runners restart_failed_env_runners",
    "replay_capacity": "buffer_size replay_buffer_config.capacity",
    "rollout_fragment_length": "sample_batch_size",
    "timesteps_per_iteration": "min_sample_timesteps_per_iteration "
    "min_sample_timesteps_per_reporting",
    "train_batch_size_per_learner": "_train_batch_size_per_learner",
    "weight_decay": "optimizer.weight_decay",
    "worker_start_timeout_s": "worker_restore_timeout_s env_runner_restore_timeout_s",
}
SPELLINGS = {name: others.split() for name, others in _SPELLINGS.items()}
RENAMED = {other: name for name, others in SPELLINGS.items() for other in others}

# Keys that `translate.py` works into other settings -> what they become, for the manual.
CONVERTED = {
    "lr_schedule entropy_coeff_schedule": "`lr`, `entropy_coeff`",
    "observation_filter": "`normalize_observations`",
    "num_gpus num_gpus_per_learner": "`num_learners`, and a Tune trial's GPUs",
    "num_cpus_for_driver": "`num_threads`, and a Tune trial's own CPUs",
    "train_batch_size_per_learner": "`train_batch_size`",
    "policies policy_mapping_fn policies_to_train": "`policies`, by calling the function for each "
    "agent, and `policies_to_train`",
    "use_kl_loss": "`kl_coeff`",
    "recreate_failed_workers restart_failed_sub_environments": "`ignore_worker_failures`",
    "initial_epsilon final_epsilon epsilon_timesteps exploration_fraction "
    "schedule_max_timesteps": "`epsilon`",
    "final_prioritized_replay_beta prioritized_replay_beta_annealing_timesteps "
    "beta_annealing_fraction": "`priority_beta`",
    "replay_buffer_config.type": "`prioritized_replay`",
    "actor_lr": "SAC's `lr`",
    "policy_model policy_model_config": "The same as `model`",
    "q_model_config.fcnet_hiddens q_model_config.post_fcnet_hiddens": "`critic_hidden`. `Q_model` "
    "is another name for the group",
    "preprocessor_pref model.dim model.framestack model.num_framestacks": "The wrapper `atari`, "
    "for an Atari id. Rewards are then clipped unless `clip_rewards` is false",
    "hiddens": "`model.head_hidden`",
    "horizon": "`env_config.max_episode_steps`; for DT, `horizon`",
    "input input_config.paths": "`data`",
    "min_train_timesteps_per_iteration": "`updates_per_iteration`",
    "evaluation_config.horizon": "`evaluation_max_steps`",
    "evaluation_config.env evaluation_config.explore": "How `Algorithm` plays an evaluation",
    "evaluation_duration_unit": "Nothing. It must be `episodes`, unless the duration is `auto`",
    "callbacks": "A wrapper around each environment",
    "explore": "The default of `compute_single_action`. Training always explores",
    "exploration_config.type": "Nothing, and it must be the algorithm's own: `EpsilonGreedy` for "
    "DQN, `PerWorkerEpsilonGreedy` for Ape-X, or else `StochasticSampling`",
}

EXPLORATION = dict.fromkeys(ALGORITHMS.values(), "StochasticSampling") | {
    "dqn": "EpsilonGreedy",
    "apex": "PerWorkerEpsilonGreedy",
}

# Every RLlib algorithm takes these, so those that have no use for one report it and go on.
SHARED = frozenset(
    """
    actions_in_input_normalized clip_actions epsilon epsilon_timesteps evaluation_interval
    evaluation_config.horizon exploration_fraction final_epsilon
    ignore_worker_failures initial_epsilon min_train_timesteps_per_iteration minibatch_size
    num_cpus_per_worker num_envs_per_worker num_epochs num_workers recreate_failed_workers
    replay_buffer_config.type replay_capacity restart_failed_sub_environments
    rollout_fragment_length sample_async schedule_max_timesteps worker_start_timeout_s
    """.split()  # noqa: SIM905
)

# RLlib 2.7's defaults: a config was tuned with them, so they hold for whatever it leaves out.
_BASE = {"gamma": 0.99, "grad_clip": None, "num_workers": 0, "num_envs_per_worker": 1}
_ACTOR_CRITIC = _BASE | {
    "num_workers": 2,
    "lambda": 1.0,
    "grad_clip": 40.0,
    "vf_loss_coeff": 0.5,
    "entropy_coeff": 0.01,
    "min_time_s_per_iteration": 1,  # RLlib's 5 or 10 s hold about as many steps.
}
_Q = _BASE | {
    "lr": 5e-4,
    "grad_clip": 40.0,
    "train_batch_size": 32,
    "rollout_fragment_length": "auto",  # That is, `n_step`.
    "n_step": 1,
    "hiddens": [256],
    "buffer_size": 50_000,
    "learning_starts": 1000,
    "target_network_update_freq": 500,
    "timesteps_per_iteration": 1000,
}
_AUTO = {"rollout_fragment_length": "auto"}
DEFAULTS: dict[str, dict[str, Any]] = {
    "pg": _BASE | _AUTO | {"lr": 4e-4, "train_batch_size": 200},
    "a2c": _ACTOR_CRITIC | _AUTO | {"lr": 1e-4, "train_batch_size": 32},
    "a3c": _ACTOR_CRITIC | {"lr": 1e-4, "rollout_fragment_length": 10},
    "ppo": _BASE
    | _AUTO
    | {
        "num_workers": 2,
        "lr": 5e-5,
        "train_batch_size": 4000,
        "sgd_minibatch_size": 128,
        "num_sgd_iter": 30,
        "lambda": 1.0,
        "clip_param": 0.3,
        "kl_coeff": 0.2,
        "kl_target": 0.01,
        "vf_loss_coeff": 1.0,
        "entropy_coeff": 0.0,
    },
    "impala": _ACTOR_CRITIC | {"lr": 5e-4, "rollout_fragment_length": 50, "train_batch_size": 500},
    "dqn": _Q,
    "apex": _Q
    | {
        "num_workers": 2,  # RLlib's 32 would not fit most machines.
        "train_batch_size": 512,
        "rollout_fragment_length": 50,
        "n_step": 3,
        "buffer_size": 2_000_000,
        "learning_starts": 50_000,
        "target_network_update_freq": 500_000,
        "timesteps_per_iteration": 25_000,
    },
    "sac": _BASE
    | _AUTO
    | dict.fromkeys(("actor_lr", "critic_lr", "alpha_lr"), 3e-4)
    | {
        "train_batch_size": 256,
        "n_step": 1,
        "tau": 5e-3,
        "initial_alpha": 1.0,
        "target_entropy": "auto",
        "target_network_update_freq": 0,
        "buffer_size": 1_000_000,
        "learning_starts": 1500,
        "timesteps_per_iteration": 100,
        "min_time_s_per_iteration": 1,
    },
    "dt": {
        "lr": 1e-4,
        "grad_clip": None,
        "train_batch_size": 32,
        "embed_dim": 128,
        "num_layers": 2,
        "num_heads": 1,
        "weight_decay": 1e-4,
        "warmup_updates": 0,
        "min_train_timesteps_per_iteration": 5000,
    },
    "bc": {"lr": 1e-4, "grad_clip": None, "train_batch_size": 2000},
}

# The other settings that decide how an algorithm learns, by tfrl's names, for each that has them.
# They are stated so that tfrl's own defaults may change. The manual lists those that RLlib lacks.
_IMPLIED: dict[str, Any] = {
    "gamma": 0.99,
    "normalize_observations": True,
    "normalize_rewards": True,
    "timesteps_per_iteration": 0,
    "min_iter_time_s": 0,
    "metrics_window": 100,
    "evaluation_episodes": 10,
    "num_cpus_per_worker": 1,
    "num_env_processes": 1,  # `foreach_env` reaches the environments themselves.
    "sample_async": False,
    "separate_critic": False,
    "critic_width": None,
    "critic_activation": None,
    "lr_kl_target": None,
    "adaptive_horizon": False,
    "barrier_coeff": 0.0,
    "reward_loss_coeff": 0.0,
    "entropy_coeff": 0.0,
    "vf_loss_coeff": 1.0,
    "double_q": True,
    "dueling": True,
    "tau": None,
    "hold_noise": False,
    "prioritized_replay": True,
    "priority_alpha": 0.6,
    "priority_beta": 0.4,
    "checkpoint_replay": False,
    "actions_in_input_normalized": False,
    "clip_actions": False,
}
IMPLIED: dict[str, dict[str, Any]] = dict.fromkeys(DEFAULTS, _IMPLIED) | {
    "impala": _IMPLIED | {"num_epochs": 1, "clip_rho": 1.0, "clip_pg_rho": 1.0, "clip_c": 1.0},
    "apex": _IMPLIED
    | {
        "training_intensity": 1,
        "epsilon_base": 0.4,
        "epsilon_alpha": 7.0,
        "num_replay_buffer_shards": 1,
    },
    "sac": _IMPLIED | {"tau": 5e-3, "prioritized_replay": False, "critic_warmup": 0},
    "dt": _IMPLIED
    | dict.fromkeys(("embed_pdrop", "resid_pdrop", "attn_pdrop"), 0.1)
    | {
        "gamma": 1.0,
        "betas": (0.9, 0.95),
        "loss_coef_actions": 1.0,
        "loss_coef_obs": 0.0,
        "loss_coef_returns_to_go": 0.0,
    },
    "bc": _IMPLIED | {"updates_per_iteration": 200},
}

# Keys that one algorithm takes, though they are refused for the others.
ALLOWED = {"sac": ("tau", "no_done_at_end")}

# Keys, as they are spelt, for which None is a value -> that value. Any other None means "not set".
NONE_MEANS: dict[str, Any] = {
    key: value
    for names, value in [
        ("grad_clip grad_norm_clipping kl_target", None),
        ("model.fcnet_activation model.post_fcnet_activation", "linear"),
        ("model.head_fcnet_activation", "linear"),
        ("vtrace_clip_rho_threshold vtrace_clip_pg_rho_threshold", 1e30),  # A cap must be finite.
        ("hiddens", ()),
        ("preprocessor_pref", "none"),
        ("minibatch_size", "auto"),  # The whole batch.
        ("min_time_s_per_iteration min_sample_timesteps_per_iteration", 0),
        ("double_q dueling prioritized_replay explore model.vf_share_layers", False),
        ("use_kl_loss use_gae use_critic vtrace", False),
    ]
    for key in names.split()
}

# RLlib writes -1 for these in a saved config, to mean "not set".
MINUS_ONE_IS_UNSET = frozenset(
    """
    buffer_size evaluation_num_episodes learning_starts metrics_smoothing_episodes min_iter_time_s
    min_sample_timesteps_per_reporting min_time_s_per_reporting min_train_timesteps_per_reporting
    model.lstm_use_prev_action_reward prioritized_replay prioritized_replay_alpha
    prioritized_replay_beta replay_buffer_config.prioritized_replay sample_batch_size
    sgd_minibatch_size timesteps_per_iteration vf_share_layers env_task_fn
    custom_async_evaluation_function
    """.split()  # noqa: SIM905
)

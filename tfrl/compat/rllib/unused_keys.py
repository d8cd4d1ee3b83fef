"""RLlib's keys that have no counterpart: those that are harmless, and those that are refused.

A `*` stands for any text.
"""

import fnmatch
from collections.abc import Iterable
from typing import Any

# Why they have no effect -> the keys. Any value is taken, and reported.
NO_EFFECT = {
    "tfrl always runs compiled TensorFlow": """
        framework use_pytorch eager eager_* no_eager_on_workers enable_tf1_exec_eagerly torch_*
        _torch_* *tf_session_args _tf_policy_handles_more_than_one_loss
    """,
    "they steer RLlib's own machinery": """
        _fake_gpus _validate_config _enable_new_api_stack _enable_learner_api _enable_rl_module_api
        enable_rl_module_and_learner enable_env_runner_and_connector_v2 enable_connectors
        add_default_connectors_* *_disable_* _dont_* _is_* is_atari _use_* model._use_* use_exec_api
        model._time_major model.always_check_shapes *prior_exploration_config algo_class
        simple_optimizer sample_collector compress_observations episodes_to_numpy
        episode_lookback_horizon disable_env_checking auto_wrap_old_gym_envs validate_* fake_sampler
        _fake_sampler create_env_on_* create_local_env_runner gym_env_vectorize_mode
        remote_worker_envs remote_env_batch_wait_ms *max_requests_in_flight_* timeout_s_*
        max_sample_requests_in_flight_per_worker broadcast_* merge_env_runner_states
        *env_runner_state_server* num_aggregat* num_data_loader_buffers num_gpu_loader_threads
        num_multi_gpu_tower_stacks minibatch_buffer_size microbatch_size learner_queue_timeout
        *synchronize_filters *_worker_filter_stats sync_filters_* count_steps_by policy_map_*
        policy_states_are_swappable multiagent.policy_map_* multiagent.count_steps_by
        in_evaluation never_skip_update _env_runners_only _skip_learners
        _per_module_overrides worker_cls optimizer.debug optimizer.max_weight_sync_delay
        *worker_side_prioritization replay_buffer_config.no_local_replay_buffer
        replay_buffer_config.replay_buffer_shards_* replay_buffer_shards_* *replay_mode
        *replay_batch_size *replay_sequence_length replay_buffer_config.storage_unit
        replay_buffer_num_slots per_worker_exploration shuffle_* vtrace_drop_last_ts
        checkpoint_trainable_policies_only export_native_model_files *uses_new_env_runners
        replay_buffer_config._enable_replay_buffer_api
    """,
    "a worker asks Ray for CPUs alone": """
        num_gpus_per_worker num_gpus_per_env_runner num_cpus_per_learner* local_gpu_idx memory
        memory_per_worker object_store_memory* placement_strategy
    """,
    "a worker is replaced when it dies, or stalls for `worker_timeout_s`": """
        max_num_*_restarts delay_between_*_restarts_s num_consecutive_*_failures_tolerance
        *_health_probe_timeout_s sample_timeout_s collect_metrics_timeout
        metrics_episode_collection_timeout_s
    """,
    "tfrl keeps its own logs, and `tfrl evaluate --video` records": """
        log_level log_sys_usage log_gradients logger_* stats_cls_lookup sampler_perf_stats_ema_coef
        keep_per_episode_custom_metrics monitor record_env render_env
    """,
    "evaluation runs in the driver, between iterations": """
        evaluation_num_workers evaluation_num_env_runners
        evaluation_parallel_to_training enable_async_evaluation always_attach_evaluation_results
        evaluation_*_timeout_s evaluation_auto_duration_* evaluation_force_reset_envs_*
        evaluation_error_after_* *offline_eval* dataset_num_iters_* input_evaluation
        ope_split_batch_by_episode
    """,
    "the optimizer is Adam, with its own constants": """
        opt_type decay momentum adam_epsilon _separate_vf_optimizer _lr_vf
    """,
    "values are learned in scaled units, without clipping": "vf_clip_param",
    "a fragment that cuts an episode bootstraps from the value": "batch_mode",
    "actions are always scaled and clipped to their space": "normalize_actions",
    "the spaces come from the environment": "observation_space action_space",
    "they belong to a feature that is off": """
        v_min v_max sigma0 categorical_distribution_temperature softmax_temp output_*
        moving_average_sqd_adv_norm_* vf_coeff bc_logstd_coeff
    """,
    "SAC's critics have ReLU layers, behind the policy's kind of encoder and memory": """
        q_model_config.*_activation q_model_config.*_initializer* q_model_config.conv_*
        q_model_config.custom_model_config use_state_preprocessor
    """,
    "priorities have a fixed floor": "*prioritized_replay_eps",
    "a data set's format is told from its content": """
        input_config.format input_config.parallelism input_read_* input_compress_columns
        input_filesystem_kwargs input_spaces_jsonable materialize_* *_batches_kwargs prelearner_*
        postprocess_inputs offline_sampling ignore_final_observation
    """,
    "tfrl chooses a picture's network and its scaling; see `model.image_encoder`": """
        model.conv_* model.grayscale model.zero_mean
    """,
    "tfrl initialises and ends its networks in its own way": """
        model.*_initializer* model.free_log_std model.log_std_clip_param model.no_final_linear
        model.fusionnet_* model.encoder_latent_dim model.state_shape
    """,
}

_OFF: tuple[Any, ...] = (False, {}, [], ())

# The keys -> the values that ask for nothing new, and why any other is refused.
REFUSED: dict[str, tuple[tuple[Any, ...], str]] = {
    "*observation_fn": (_OFF, "a critic sees more through `central_critic`"),
    "algorithm_config_overrides_per_module": (_OFF, "every policy has the run's settings"),
    "use_gae use_critic": ((True,), "advantages always come from GAE; see `lambda`"),
    "vtrace": ((True,), "IMPALA always uses V-trace; A2C is the same without it"),
    "replay_proportion": ((0,), "IMPALA has no replay; `num_sgd_iter` reuses a batch"),
    "noisy parameter_noise soft_q": (_OFF, "Q-learning explores by epsilon"),
    "twin_q": ((True,), "SAC always has two critics"),
    "_deterministic_loss _use_beta_distribution": (_OFF, "SAC samples a squashed Gaussian"),
    "q_model_config.custom_model": (_OFF, "the critics use the policy's `custom_model`"),
    "num_atoms": ((1,), "there is no distributional Q-learning"),
    "tau": ((1,), "in an RLlib config only SAC takes it, and DQN copies its target network whole"),
    "td_error_loss_fn": (("huber",), "the TD loss is Huber's; a `learner` class can change it"),
    "grad_clip_by": (("global_norm",), "gradients are clipped by their global norm"),
    "beta": ((0,), "that is MARWIL, and tfrl has plain behaviour cloning"),
    "discount": ((1,), "returns-to-go are not discounted"),
    "soft_horizon no_done_at_end": (_OFF, "have the environment report `truncated` instead"),
    "action_mask_key": (("action_mask",), "the mask is the observation's `action_mask`"),
    "evaluation_config.input evaluation_config.input_": (("sampler",), "evaluation plays `env`"),
    "*off_policy_estimation_methods": (_OFF, "there is no off-policy estimation"),
    "output": (_OFF, "record episodes with `tfrl collect` instead"),
    "custom_resources_*": (_OFF, "a worker asks Ray for CPUs alone"),
    "extra_python_environs_*": (_OFF, "set them in Ray's `runtime_env` instead"),
    "env_task_fn": (_OFF, "call `algorithm.foreach_env` from `on_train_result` instead"),
    "callbacks_on_*": (_OFF, "put it in a subclass of DefaultCallbacks instead"),
    "model.custom_preprocessor": (_OFF, "wrap the environment, or give an encoder instead"),
    "model.*use_layernorm": (_OFF, "give an encoder of your own as `custom_model` instead"),
    """model.custom_action_dist *rl_module_spec *learner_class learner_config_dict env_runner_cls
    *_connector custom_*eval*_function before_learn_on_batch after_train_step offline_data_class
    offline_loss_for_module_fn input_filesystem""": (_OFF, "it plugs into RLlib's own classes"),
}


def _matches(key: str, patterns: str) -> bool:
    return any(fnmatch.fnmatchcase(key, pattern) for pattern in patterns.split())


def why_no_effect(key: str) -> str | None:
    return next((why for why, patterns in NO_EFFECT.items() if _matches(key, patterns)), None)


def refusal(key: str) -> tuple[tuple[Any, ...], str] | None:
    return next((rule for patterns, rule in REFUSED.items() if _matches(key, patterns)), None)


def names() -> Iterable[str]:
    """Those that are spelt out in full."""
    return (key for key in " ".join([*NO_EFFECT.values(), *REFUSED]).split() if "*" not in key)

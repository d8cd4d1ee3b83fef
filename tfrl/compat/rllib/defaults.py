"""What a key that was not set reads as. Reading it sets nothing, so it draws no notice."""

from copy import deepcopy
from typing import Any

from tfrl.compat.rllib import keys, model_keys
from tfrl.configs import plain


def implied(algo: str) -> dict[str, Any]:
    fields = plain.CONFIGS[algo].model_fields
    return {name: value for name, value in keys.IMPLIED[algo].items() if name in fields}


def of(algo: str) -> dict[str, Any]:
    """By dotted key: RLlib's defaults, with those that the translation applies as it goes."""
    values: dict[str, Any] = {
        "explore": True,
        "exploration_config.type": keys.EXPLORATION[algo],
        "model.fcnet_hiddens": [] if algo == "dt" else [256, 256],
        "model.fcnet_activation": "relu" if algo == "sac" else "tanh",
        "model.post_fcnet_hiddens": [],
        "model.post_fcnet_activation": "relu",
        "model.vf_share_layers": True,
        "model.max_seq_len": 5 if algo == "dt" else 20,
        "model.custom_model_config": {},
        "model.attention_memory_training": 50,
    }
    for switch, (_, table) in model_keys.MEMORIES.items():
        values |= dict.fromkeys([switch, *model_keys.PREVIOUS[switch]], False)
        values |= {key: default for key, (_, default) in table.items()}
    if algo == "dqn":
        values |= {"initial_epsilon": 1.0, "final_epsilon": 0.02, "epsilon_timesteps": 10_000}
    if algo == "sac":
        values |= {"q_model_config.fcnet_hiddens": [256, 256], "twin_q": True}
    usual = {keys.RENAMED.get(key, key): value for key, value in keys.DEFAULTS[algo].items()}
    return values | implied(algo) | deepcopy(usual)

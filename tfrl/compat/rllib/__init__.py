"""RLlib's names, over tfrl. See docs/migrating-from-rllib.md. Nothing here imports RLlib."""

import importlib
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from tfrl.base.errors import import_extra
from tfrl.base.registry import register_env
from tfrl.compat.rllib.agents import MultiAgentEnv, ParallelPettingZooEnv, PettingZooEnv, PolicySpec
from tfrl.compat.rllib.algorithm import Algorithm, get_algorithm_class
from tfrl.compat.rllib.builder import (
    A2CConfig,
    A3CConfig,
    AlgorithmConfig,
    ApexDQNConfig,
    BCConfig,
    DQNConfig,
    DTConfig,
    IMPALAConfig,
    PGConfig,
    PPOConfig,
    SACConfig,
)
from tfrl.compat.rllib.callbacks import DefaultCallbacks
from tfrl.compat.rllib.envs import StatelessCartPole
from tfrl.compat.rllib.models import DNCMemory, GTrXLNet, ModelCatalog, TFModelV2
from tfrl.compat.rllib.sample_batch import SampleBatch
from tfrl.envs.making import EnvContext

if TYPE_CHECKING:
    from tfrl.compat.rllib.dt_policy import DTPolicy

    DTTorchPolicy = DTPolicy

# The same things under the names of other versions.
get_agent_class = get_trainer_class = get_algorithm_class
ImpalaConfig, ApexConfig = IMPALAConfig, ApexDQNConfig

# RLlib's module -> its config, and the names of its class. `__getattr__` gives both.
_MODULES: dict[str, tuple[type[AlgorithmConfig], tuple[str, ...]]] = {
    "pg": (PGConfig, ("PG", "PGTrainer")),
    "a2c": (A2CConfig, ("A2C", "A2CTrainer")),
    "a3c": (A3CConfig, ("A3C", "A3CTrainer")),
    "ppo": (PPOConfig, ("PPO", "PPOTrainer")),
    "impala": (IMPALAConfig, ("IMPALA", "Impala", "ImpalaTrainer")),
    "dqn": (DQNConfig, ("DQN", "DQNTrainer")),
    "apex_dqn": (ApexDQNConfig, ("ApexDQN", "ApexTrainer")),
    "sac": (SACConfig, ("SAC", "SACTrainer")),
    "dt": (DTConfig, ("DT",)),
    "bc": (BCConfig, ("BC", "BCTrainer")),
}

__all__ = [
    "A2CConfig",
    "A3CConfig",
    "Algorithm",
    "AlgorithmConfig",
    "ApexConfig",
    "ApexDQNConfig",
    "BCConfig",
    "DNCMemory",
    "DQNConfig",
    "DTConfig",
    "DTPolicy",
    "DTTorchPolicy",
    "DefaultCallbacks",
    "EnvContext",
    "GTrXLNet",
    "IMPALAConfig",
    "ImpalaConfig",
    "ModelCatalog",
    "MultiAgentEnv",
    "PGConfig",
    "PPOConfig",
    "ParallelPettingZooEnv",
    "PettingZooEnv",
    "PolicySpec",
    "SACConfig",
    "SampleBatch",
    "StatelessCartPole",
    "TFModelV2",
    "get_agent_class",
    "get_algorithm_class",
    "get_trainer_class",
    "register_env",
    "register_with_tune",
]


def register_with_tune() -> None:
    """Makes Ray Tune's "PPO", "A2C" and so on train tfrl, now and after any `ray.shutdown()`."""
    import_extra("ray.tune", "tune")
    importlib.import_module("tfrl.compat.rllib.trainable").register()


def __getattr__(name: str) -> Any:
    if name in ("DTPolicy", "DTTorchPolicy"):  # It needs TensorFlow.
        return importlib.import_module("tfrl.compat.rllib.dt_policy").DTPolicy
    for module, (config, names) in _MODULES.items():
        if name in names:
            return config().algo_class
        if name == module:
            configs = {key: value for key, value in globals().items() if value is config}
            classes = dict.fromkeys(names, config().algo_class)
            return SimpleNamespace(DEFAULT_CONFIG=config().to_dict(), **configs, **classes)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

"""Reinforcement learning for agents that must remember.

Importing this loads neither TensorFlow nor Ray: each is imported where it is first needed.
"""

import importlib
from typing import TYPE_CHECKING, Any

from tfrl.analysis.drift import drift
from tfrl.analysis.evaluation import evaluate
from tfrl.api import (
    A2CConfig,
    A3CConfig,
    ApexConfig,
    BCConfig,
    DQNConfig,
    DTConfig,
    IMPALAConfig,
    IQLConfig,
    PGConfig,
    PPOConfig,
    SACConfig,
)
from tfrl.base.errors import CheckpointError, ConfigError, DataError, Error, WorkerError
from tfrl.base.registry import register_env, register_model
from tfrl.configs.models import DNCConfig, GRUConfig, GTrXLConfig, LRUConfig, LSTMConfig, MLPConfig
from tfrl.datasets.episodes import Episodes
from tfrl.envs.ids import register_tasks
from tfrl.envs.making import EnvContext
from tfrl.serving.loading import export, load_policy
from tfrl.serving.policy import Policy
from tfrl.serving.versions import rollback
from tfrl.training.run import train
from tfrl.training.setup import restore

if TYPE_CHECKING:
    from tfrl import returns, testing
    from tfrl.envs.graph import GraphEnv

__version__ = "0.3.0"
__all__ = [
    "A2CConfig",
    "A3CConfig",
    "ApexConfig",
    "BCConfig",
    "CheckpointError",
    "ConfigError",
    "DNCConfig",
    "DQNConfig",
    "DTConfig",
    "DataError",
    "EnvContext",
    "Episodes",
    "Error",
    "GRUConfig",
    "GTrXLConfig",
    "GraphEnv",
    "IMPALAConfig",
    "IQLConfig",
    "LRUConfig",
    "LSTMConfig",
    "MLPConfig",
    "PGConfig",
    "PPOConfig",
    "Policy",
    "SACConfig",
    "WorkerError",
    "drift",
    "evaluate",
    "export",
    "load_policy",
    "register_env",
    "register_model",
    "restore",
    "returns",
    "rollback",
    "testing",
    "train",
]

register_tasks()


def __getattr__(name: str) -> Any:
    if name in ("returns", "testing"):  # These need TensorFlow.
        return importlib.import_module(f"tfrl.{name}")
    if name == "GraphEnv":
        return importlib.import_module("tfrl.envs.graph").GraphEnv
    raise AttributeError(f"module 'tfrl' has no attribute {name!r}")

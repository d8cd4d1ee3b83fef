"""Reinforcement learning for agents that must remember."""

import importlib
import os
from typing import Any

from tfrl.errors import CheckpointError, ConfigError, DataError, Error, WorkerError

__version__ = "0.1.0"

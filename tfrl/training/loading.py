"""Policies from wherever they are stored. Nothing here imports what a file names."""

from pathlib import Path
from typing import Any

from tfrl import files
from tfrl.configs import plain
from tfrl.configs.common import Config
from tfrl.configs.models import resolve_model
from tfrl.policy.policy import Policy
from tfrl.serving import saved_model
from tfrl.training import checkpoint


def load_policy(source: str | Path) -> Policy:
    """A policy from an export, a run directory or a checkpoint."""
    if version := saved_model.find(Path(source).expanduser()):
        return saved_model.load(version)
    network, config = _network(checkpoint.read(source))
    from tfrl.policy.graph import live_policy

    return live_policy(network, config)


def export(source: str | Path, export_dir: str | Path) -> Path:
    """Exports a run or a checkpoint as the next version in `export_dir`, and gives its path."""
    files.require_writable(Path(export_dir).expanduser(), "export_dir")
    network, config = _network(checkpoint.read(source))
    from tfrl.serving.export import export_network

    return export_network(network, config, export_dir)


def _network(saved: checkpoint.Checkpoint) -> tuple[Any, Config]:
    config = plain.from_plain(saved.config)
    plain.refuse_unsaved(config.model, "model")
    resolved = config.replace(model=resolve_model(config.model, may_import=False))
    from tfrl.models import weights
    from tfrl.policy.graph import make_network

    network = make_network(resolved, saved.task, saved.state["tally"]["timesteps"])
    weights.set_weights(weights.named_variables(network), saved.arrays("model"))
    return network, config

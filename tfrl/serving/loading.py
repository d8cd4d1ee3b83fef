"""Policies from wherever they are stored. Nothing here imports what a file names."""

import os
import pkgutil
from pathlib import Path
from typing import Any

import numpy as np

from tfrl.base.errors import CheckpointError, ConfigError, require_keras
from tfrl.configs import plain, sizes
from tfrl.configs.common import Config
from tfrl.configs.models import resolve_model
from tfrl.serving import address, layout, origin, runtimes
from tfrl.serving.client import RemotePolicy
from tfrl.serving.policy import Policy
from tfrl.serving.team import TeamPolicy
from tfrl.specs.description import stored_acts
from tfrl.specs.roles import Role
from tfrl.storage import checkpoint, migrations


def load_policy(source: str | Path, agent: Any = None, *, log: str | Path | None = None) -> Policy:
    """Loads a policy from an export, a run directory or a checkpoint, or connects to a server.

    Args:
      source: A path, or a server's address: `http://HOST:8501/v1/models/NAME` or
        `grpc://HOST:8500/NAME`. The serving reference covers versions, deadlines and TLS.
      agent: With several agents, the id of the one to act for. Keep one state for each.
      log: A folder to record every decision in, which `--data` and `tfrl drift` read.

    Returns:
      The policy.

    Raises:
      CheckpointError: The source is missing or damaged, or the server lacks the model.
      ConfigError: `agent` is needed but missing, or is given for a single-agent policy.
    """
    if not (log is None or (isinstance(log, str | os.PathLike) and os.fspath(log))):
        raise ConfigError(f"`log` must be the path of a folder, not {log!r}.")
    policies = load_policies(source)
    role = policies[0].description.role
    if agent is not None and not role:
        raise ConfigError(f"`agent` is {agent!r}, but {source} is the policy of a single agent.")
    if agent is None and len(policies) > 1:
        agents = ", ".join(x for each in TeamPolicy(policies).roles for x in each.agents)
        raise ConfigError(f"{source} has several policies. Give `agent`, one of: {agents}.")
    layout.mention_wrappers(policies[0].description, source)
    policy = policies[0] if agent is None else TeamPolicy(policies)[agent]
    if log is not None:
        policy.log_to(Path(log).expanduser())
    return policy


def load_policies(source: str | Path) -> list[Policy]:
    """One, unless `source` holds a whole team."""
    if address.is_address(source):
        return [RemotePolicy(address.parse(str(source)))]
    if version := layout.find(path := _path(source)):
        return [runtimes.load(version)]
    if not checkpoint.candidates(path) and (versions := layout.find_team(path)):
        return [runtimes.load(version) for version in versions]
    saved = checkpoint.read(source)
    loaded = {role: load_network(saved, role) for role in _roles(saved)}
    from tfrl.serving.live import live_policy

    inputs = saved.state.get("inputs", {})
    policies = [
        live_policy(network, config, role, inputs.get(role.name if role else ""))
        for role, (network, config) in loaded.items()
    ]
    for policy in policies:
        policy.trained_in = policy.trained_in._replace(is_trusted=False)
    return policies


def _roles(saved: checkpoint.Checkpoint) -> list[Role | None]:
    return [*saved.team] or [None]


def export(
    source: str | Path, export_dir: str | Path, format: str = "saved_model", *, force: bool = False
) -> Path:
    """Exports a trained policy as the next numbered version in a directory.

    Args:
      source: A checkpoint, or a run directory, whose newest checkpoint is used.
      export_dir: The directory of versions. It can hold only one format.
      format: `saved_model`, `litert` or `onnx`.
      force: Adds the version even if its spaces differ from those of the newest one there, which
        breaks the clients of a server that follows the directory.

    Returns:
      The path of the new version. With several agents, it is `export_dir`, in which each policy
        has its own directory of versions.

    Raises:
      ConfigError: The format or the spaces differ from the directory's, or `source` is an export.
      CheckpointError: The checkpoint cannot be read, or the export fails its checks.
    """
    path = _path(source)
    if address.is_address(source) or origin.exported_versions(path):
        raise ConfigError(
            f"{source} is already exported. Give its run, or go back to it with `tfrl rollback`."
        )
    layout.require_room(Path(export_dir).expanduser(), format)
    saved = checkpoint.read(source)
    loaded = [load_network(saved, role) for role in _roles(saved)]
    from tfrl.serving.export import export_network, export_team

    trained = origin.Trained.of(saved)
    if not saved.team:
        return export_network(*loaded[0], export_dir, format, force=force, trained=trained)
    actors = {role: network for role, (network, _) in zip(saved.team, loaded, strict=True)}
    return export_team(actors, loaded[0][1], export_dir, format, force, trained)


def _path(source: Any) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise ConfigError(f"A policy's source is a path or an address, not {source!r}.")
    return Path(source).expanduser()


def load_network(saved: checkpoint.Checkpoint, role: Role | None = None) -> tuple[Any, Config]:
    if saved.team and not role:
        raise ConfigError(f"{saved.path} has several agents, and this needs the run of one.")
    task, prefix = (saved.team[role], f"/policies/{role.name}") if role else (saved.task, "")
    config = plain.from_plain(saved.config)
    plain.refuse_unsaved(config.model, "model")
    model = resolve_model(config.model, may_import=False)
    if config.needs_returns and None in map(saved.config.get, ("horizon", "target_return")):
        raise CheckpointError(f"{saved.path} is damaged: it lacks `horizon` or `target_return`.")
    sizes.require_room_to_act(config, task, saved.arrays_file)
    arrays = saved.arrays(f"model{prefix}")
    values = {k: x for k, x in arrays.items() if not k.startswith("critic/")}
    for name, value in values.items():
        if value.dtype.kind not in "biuf" or np.isnan(value).any():
            raise CheckpointError(f"{saved.path} is damaged: the weight {name!r} is not numbers.")
    require_keras()
    from tfrl.ops import weights

    network = pkgutil.resolve_name(config.learner_class).make_actor(
        config.replace(model=model), task
    )
    network.explore(config.epsilon_at(saved.state["tally"]["timesteps"], 0))
    network.acts = stored_acts(saved.state, saved.path)
    variables = weights.named_variables(network)
    weights.set_weights(variables, migrations.with_statistics(values, variables))
    return network, config

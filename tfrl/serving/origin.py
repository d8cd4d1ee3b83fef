"""What an export keeps of its run: where it came from, and what a new run needs to start from it.

That is a small checkpoint among its assets, with the weights, the summary of the inputs, and only
those settings that shape the model.
"""

import dataclasses
import datetime
import math
import statistics
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tfrl.base import files
from tfrl.base.errors import CheckpointError, ConfigError
from tfrl.configs import continuing, plain, sharing
from tfrl.configs.common import Config
from tfrl.configs.stored_model import StoredModel
from tfrl.serving import layout
from tfrl.specs import profile
from tfrl.specs.description import Description
from tfrl.specs.roles import Team, role_of
from tfrl.specs.task import Task
from tfrl.storage import checkpoint

_SCORES = {"score": "evaluation", "estimated_score": "estimate"}


class Trained(NamedTuple):
    run: str | None
    state: Mapping[str, Any]  # As a checkpoint has these three.
    weights: Mapping[str, np.ndarray]
    team: Team

    @classmethod
    def of(cls, saved: checkpoint.Checkpoint) -> "Trained":
        path = saved.path.resolve()
        path = path.parent.parent if path.parent.name == "checkpoints" else path
        run = f"{path.parent.name}/best" if path.name == "best" else path.name
        return cls(run, saved.state, saved.arrays("model"), saved.team)


def add(
    draft: Path, base: Path, about: Description, config: Config, trained: Trained
) -> Description:
    """Writes the checkpoint into a draft in `base`, and gives the description with its origin."""
    name, steps = about.role.name if about.role else "", trained.state["tally"]["timesteps"]
    inputs = {k: x for k, x in trained.state.get("inputs", {}).items() if k == name}
    shared = sharing.shared(plain.to_plain(config))
    if isinstance(encoder := config.model.encoder, StoredModel):
        shared["model"]["encoder"] = {"architecture": encoder.architecture}
    own = f"policies/{name}/" if name else ""
    checkpoint.write(
        draft / layout.START,
        {key: x for key, x in shared.items() if key in continuing.SHAPING},
        next(iter(trained.team.values()), about.task),
        {"tally": {"timesteps": steps}, "inputs": inputs},
        {"model": {key: x for key, x in trained.weights.items() if key.startswith(own)}},
        trained.team,
    )
    date = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    return dataclasses.replace(
        about,
        origin={"run": trained.run, "step": steps, "date": date, **_score(trained.state)},
        input_ranges=profile.ranges(about.task, inputs[name]) if inputs else {},
        withdrawn=[int(x.name) for x in files.numbered(base / layout.WITHDRAWN)],
    )


def _score(state: Mapping[str, Any]) -> dict[str, Any]:
    recent = [episode[0] for episode in state["tally"].get("recent", ())]
    scores = {"final": (state.get("final") or {}).get("final/episode_reward_mean")}
    scores |= {kind: state.get(key) for key, kind in _SCORES.items()}
    scores["training"] = statistics.fmean(recent) if recent else None
    kind = next((k for k, x in scores.items() if x is not None and math.isfinite(x)), None)
    return {"score": kind and scores[kind], "score_from": kind}


def in_words(origin: Mapping[str, Any]) -> str:
    if not origin:
        return "of unknown origin"
    score = f", {origin['score_from']} score {origin['score']:.4g}" if origin["score_from"] else ""
    run = f"run {origin['run']}" if origin["run"] else "a run with no directory"
    return f"from {run} at step {origin['step']:,}{score}, exported {origin['date']}"


def exported_versions(path: Path) -> list[Path]:
    """The newest of each policy. There are none if `path` is a run or a checkpoint."""
    if checkpoint.candidates(path):
        return []
    return [version] if (version := layout.find(path)) else layout.find_team(path)


def read_start(source: str | Path) -> list[checkpoint.Checkpoint]:
    """The checkpoints that hold the weights to start from: a team's exports have one each."""
    versions = exported_versions(path := Path(source).expanduser())
    for version in (x for x in versions if not (x / layout.START).is_dir()):
        raise CheckpointError(
            f"{version} holds no weights to start from, as before tfrl 0.3.0. Give its run."
        )
    each = [checkpoint.read(x / layout.START) for x in versions] or [checkpoint.read(path)]
    if versions and len(each) < len(each[0].team):
        raise ConfigError(f"{path} is a part of a team. Give the directory of all its policies.")
    return each


def inputs_of(path: Path, agent: Any) -> tuple[Task, Any]:
    """A policy's task, and the summary of its inputs if it has one."""
    if versions := exported_versions(path):
        abouts = [layout.read(version) for version in versions]
        tasks: Any = {about.role: about.task for about in abouts}
        stored = [
            checkpoint.read(x / layout.START) for x in versions if (x / layout.START).is_dir()
        ]
    else:
        stored = [checkpoint.read(path)]
        tasks = stored[0].team or {None: stored[0].task}
    if (agent is None and len(tasks) > 1) or (agent is not None and None in tasks):
        agents = [x for role in tasks if role for x in role.agents]
        raise ConfigError(f"`agent` is {agent!r}, and {path} has the agents {agents}.")
    role = next(iter(tasks)) if agent is None else role_of(agent, tasks)
    inputs = {name: x for saved in stored for name, x in saved.state.get("inputs", {}).items()}
    return tasks[role], inputs.get(role.name if role else "")

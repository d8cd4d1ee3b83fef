"""All that a client must know to act with a policy: the contents of an export's `tfrl.json`."""

import dataclasses
import functools
import json
import logging
from collections.abc import Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np

from tfrl.base.errors import CheckpointError, check_version
from tfrl.specs import profile
from tfrl.specs.roles import Role
from tfrl.specs.spaces import Field
from tfrl.specs.task import Task, action_range

FORMAT_VERSION = 1
Acts = Literal["greedy", "sampled"]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Description:
    task: Task
    state_size: int
    noise_size: int
    reads_reward: bool
    extra_inputs: dict[str, float]  # Further float32 `[B]` inputs, with their defaults.
    return_range: list[float] | None = None  # Of the data that a Decision Transformer learned.
    algo: str
    acts: Acts = "greedy"  # How it plays unless it is told, as its run chose.
    env: str | None = None  # A Gymnasium id, never anything to import.
    env_name: str | None = None  # As the run named it. It is only ever compared.
    # Here and in `wrappers`, a marker stands for each value that was withheld.
    env_config: dict[str, Any] = dataclasses.field(default_factory=dict)
    # What observations have passed through, in the form of the setting. A client must do the same.
    wrappers: list[Any] = dataclasses.field(default_factory=list)
    weights_digest: str | None = None  # Tells apart exports that were given the same number.
    role: Role | None = None  # The agents that it plays, if it is one policy of a team.
    origin: dict[str, Any] = dataclasses.field(default_factory=dict)  # Run, step, date and score.
    # By tensor, the least, the middle and the greatest of each number in training.
    input_ranges: dict[str, list[list[float]]] = dataclasses.field(default_factory=dict)
    withdrawn: list[int] = dataclasses.field(
        default_factory=list
    )  # Versions, when it was exported.

    @property
    def remembers(self) -> bool:
        """Whether its state holds more than the last action."""
        return self.state_size > self.task.action_size

    def far_bounds(self) -> list[tuple[Field, np.ndarray, np.ndarray]]:
        """The fields whose ranges are known, each with the values past which it is far outside."""
        found = []
        for field in (x for x in self.task.obs.fields if x.name in self.input_ranges):
            ends = np.reshape(self.input_ranges[field.name], (3, 1, *field.shape))
            bounds = np.clip(profile.far_bounds(*ends), -3e38, 3e38).astype(np.float32)
            found.append((field, bounds[0], bounds[1]))
        return found

    @functools.cached_property
    def row_bytes(self) -> int:
        """About what a decision takes in memory."""
        return 300 + sum(field.size * field.dtype.itemsize for field in self.task.obs.fields)

    def probabilities(self, log_probs: np.ndarray) -> np.ndarray:
        """From the `sample` signature's. A continuous action has its density in its own units."""
        # A Decision Transformer's continuous actions are certain, even when it samples.
        scales = [] if self.algo == "dt" else [action_range(x)[3] for x in self.task.continuous]
        return np.exp(log_probs - sum(np.log(x, dtype=float).sum() for x in scales))

    def to_text(self) -> str:
        values = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        task, role = values.pop("task"), values.pop("role")
        values |= {"role": role.to_json()} if role else {}
        tensors = {
            f"{kind}_tensors": [
                {"name": f.name, "path": f.path, "shape": f.shape, "dtype": f.dtype.name}
                for f in layout.fields
            ]
            for kind, layout in [("observation", task.obs), ("action", task.action)]
        }
        whole = {"format_version": FORMAT_VERSION, **values, **task.to_json(), **tensors}
        return json.dumps(whole, indent=1, allow_nan=False)

    @classmethod
    def from_text(cls, text: str | bytes, source: object) -> "Description":
        try:
            values = json.loads(text)
            check_version(values["format_version"], FORMAT_VERSION, source)
            if values["env"] is not None and ":" in values["env"]:
                raise ValueError(f"its environment {values['env']!r} would import a module")
            about = cls(
                task=Task.from_json(values),
                state_size=int(values["state_size"]),
                noise_size=int(values["noise_size"]),
                reads_reward=bool(values["reads_reward"]),
                extra_inputs={name: float(x) for name, x in values["extra_inputs"].items()},
                return_range=[float(x) for x in values.get("return_range") or ()] or None,
                algo=values["algo"],
                acts=stored_acts(values, source),
                env=values["env"] and str(values["env"]),
                env_name=values.get("env_name") and str(values["env_name"]),
                env_config=dict(values["env_config"]),
                wrappers=list(values.get("wrappers", ())),
                weights_digest=values.get("weights_digest"),
                role=Role.from_json(values["role"]) if "role" in values else None,
                origin=_origin(values.get("origin")),
                input_ranges=dict(values.get("input_ranges", {})),
                withdrawn=[int(x) for x in values.get("withdrawn", ())],
            )
            about.far_bounds()
            return about
        except CheckpointError:
            raise
        except Exception as error:  # Gymnasium refuses a bad space in many ways.
            raise CheckpointError(f"{source} does not describe a policy: {error!r}") from None


def _origin(values: Any) -> dict[str, Any]:
    kinds = {"run": str, "step": int, "date": str, "score": float, "score_from": str}
    return {k: values[k] and kind(values[k]) for k, kind in kinds.items()} if values else {}


def stored_acts(values: Mapping[str, Any], source: object) -> Acts:
    if (acts := values.get("acts", "greedy")) not in get_args(Acts):
        raise CheckpointError(f"{source} is damaged: `acts` is {acts!r}, not greedy or sampled.")
    return acts


def warn_if_far(target_return: float, return_range: Sequence[float]) -> None:
    low, high = return_range
    margin = max((high - low) / 2, max(-low, high) / 10)
    if not low - margin <= target_return <= high + margin:
        logging.getLogger("tfrl").warning(
            f"`target_return` {target_return:g} is far outside the data's returns, {low:g} to "
            f"{high:g}. A Decision Transformer can only act as some of its data did."
        )

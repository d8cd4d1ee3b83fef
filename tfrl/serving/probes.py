"""Made-up requests for any policy, and a comparison of two runtimes on them. NumPy only."""

from collections.abc import Mapping

import numpy as np

from tfrl.policy.description import Description
from tfrl.policy.policy import Run
from tfrl.policy.task import Task
from tfrl.spaces import Field

SIGNATURES = ("serving_default", "sample", "override")
Arrays = dict[str, np.ndarray]

_ROWS, _STEPS = 4, 64
_TOLERANCE = 1e-3
_TIES = 0.02  # The share of steps at which rounding may tip a choice between near-equal actions.


def first_step(about: Description, signature: str, rows: int, rng: np.random.Generator) -> Arrays:
    """Valid, random inputs for `rows` episodes that are starting."""
    task = about.task
    inputs = {field.name: _values(field, rows, rng) for field in task.obs.fields}
    inputs |= _masks(task, rows, rng)
    inputs["reward"] = rng.standard_normal(rows, np.float32)
    inputs["is_first"] = np.ones(rows, bool)
    inputs["state"] = np.zeros((rows, about.state_size), np.float32)
    inputs |= {name: np.full(rows, x, np.float32) for name, x in about.extra_inputs.items()}
    if signature == "sample":
        inputs["noise"] = rng.random((rows, about.noise_size), np.float32)
    if signature == "override":
        inputs |= {f"prev_{f.name}": _values(f, rows, rng) for f in task.action.fields}
    return inputs


def difference(about: Description, expected: Run, actual: Run) -> str | None:
    """Plays overlapping episodes through every signature, and says where `actual` departs."""
    rng = np.random.default_rng(0)
    exact = {field.name for field in about.task.action.fields if field.is_discrete}
    for signature in SIGNATURES:
        state = np.zeros((_ROWS, about.state_size), np.float32)
        wanted, found = [], []
        for step in range(_STEPS):
            inputs = first_step(about, signature, _ROWS, rng)
            # Row 0 plays one long episode, and the others ever shorter ones.
            inputs["is_first"] = step % (_STEPS >> np.arange(_ROWS)) == 0
            inputs["state"] = np.where(inputs["is_first"][:, None], np.float32("nan"), state)
            wanted.append(expected(signature, inputs))
            found.append(actual(signature, inputs))
            state = wanted[-1]["next_state"]
        for name in wanted[0]:
            ours, theirs = _joined(wanted, name), _joined(found, name)
            if not np.isfinite(ours).all():
                return f"the policy's own `{name}` is not finite"
            slack = 0 if name in exact else _TOLERANCE * np.abs(ours).max(0).clip(1)
            wrong = ~(np.abs(ours - theirs) <= slack).all(1)
            if wrong.mean() > _TIES or not np.isfinite(theirs).all():
                return (
                    f"`{name}` of `{signature}` differs from the live policy's at {wrong.sum()} "
                    f"of {len(wrong)} steps"
                )
    return None


def _joined(outputs: list[Mapping[str, np.ndarray]], name: str) -> np.ndarray:
    return np.concatenate([x[name].reshape(_ROWS, -1) for x in outputs], dtype=np.float64)


def _values(field: Field, rows: int, rng: np.random.Generator) -> np.ndarray:
    shape = (rows, *field.shape)
    if field.is_discrete:
        return (field.starts + rng.integers(field.counts, size=shape)).astype(field.dtype)
    low, high = (x.astype(np.float64) for x in (field.space.low, field.space.high))
    narrow = high / 2 - low / 2 < 1e6
    inside = rng.uniform(np.where(narrow, low, 0), np.where(narrow, high, 0), shape)
    values = np.where(narrow, inside, rng.standard_normal(shape).clip(low, high))
    return (values if field.dtype.kind == "f" else values.round()).astype(field.dtype)


def _masks(task: Task, rows: int, rng: np.random.Generator) -> Arrays:
    """Action masks that leave every group at least one choice."""
    if not task.mask_fields:
        return {}
    sure = rng.integers(task.counts, size=(rows, len(task.counts)))[..., None]
    legal = (rng.random((rows, *task.exists.shape)) < 0.5) | (sure == range(task.counts.max()))
    fields = [task.obs.fields[i] for i in task.mask_fields]
    parts = np.split(legal[:, task.masked], np.cumsum([f.size for f in fields])[:-1], 1)
    pairs = zip(fields, parts, strict=True)
    return {f.name: part.reshape(rows, *f.shape).astype(f.dtype) for f, part in pairs}

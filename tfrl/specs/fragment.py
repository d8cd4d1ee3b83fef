"""The unit of experience. NumPy only, though its fields hold tensors inside a learner."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl.specs.task import Task


class Fragment(NamedTuple):
    """`[T + 1, B]` rows of raw data, and the state that they started from.

    A row is an observation, how it was reached, and the action chosen there. An episode's final
    observation has a row of its own, so a truncated episode bootstraps from the right observation
    with the right memory. Row T is the next fragment's row 0; its action is not yet chosen.
    """

    obs: tuple[Any, ...]  # One `[T + 1, B, ...]` for each field of the space.
    reward: Any  # For the step that led here; 0 where `is_first`.
    is_first: Any
    is_last: Any  # A final observation: its action is never applied, and is no real step.
    terminated: Any  # A final observation that has no value.
    action: Any  # `[T + 1, B, A]`: the raw action, before scaling and clipping.
    log_prob: Any  # Of that action, under the policy that sampled it.
    mask: Any  # True on real steps: the rows whose action was applied.
    extras: dict[str, Any]  # The task's, and whatever else a learner adds, `[T + 1, B, ...]`.
    state: Any  # `[B, S]`, before row 0.
    env_id: Any  # `[B]`: which environment and seat. One's columns are in order of time.

    @classmethod
    def zeros(cls, task: Task, rows: int, columns: int, state_size: int) -> "Fragment":
        def array(dtype: Any, *shape: int) -> np.ndarray:
            return np.zeros((rows, columns, *shape), dtype)

        return cls(
            obs=tuple(array(field.dtype, *field.shape) for field in task.obs.fields),
            reward=array(np.float32),
            is_first=array(bool),
            is_last=array(bool),
            terminated=array(bool),
            action=array(np.float32, task.action_size),
            log_prob=array(np.float32),
            mask=~array(bool),
            extras={name: array(np.float32) for name in task.extras},
            state=np.zeros((columns, state_size), np.float32),
            env_id=np.arange(columns, dtype=np.int32),
        )

    def map_rows(self, fn: Callable[[Any], Any], state: Any = None) -> "Fragment":
        """Applies `fn` to every time-major field. The state stays unless another is given."""
        mapped = _map([self], fn, lambda columns: columns)
        return mapped if state is None else mapped._replace(state=state)

    def columns(self, which: Any, take: Callable[..., Any] | None = None) -> "Fragment":
        """`take(array, which, axis=)` stands in for indexing, where the fields are tensors."""
        if take:
            return _map([self], lambda x: take(x, which, axis=1), lambda x: take(x, which, axis=0))
        return _map([self], lambda rows: rows[:, which], lambda columns: columns[which])

    @property
    def width(self) -> int:
        return self.reward.shape[1]

    @property
    def learned_reward(self) -> Any:
        """`reward`, after any clipping and with any bonus."""
        return self.extras.get("learned_reward", self.reward)

    def with_learned_reward(self, rewards: Any) -> "Fragment":
        return self._replace(extras=self.extras | {"learned_reward": rewards})

    def count_steps(self) -> int:
        return int(np.count_nonzero(self.mask[:-1]))

    def arrays(self) -> dict[str, Any]:
        """Every array by a name; not copies."""
        named = self._asdict()
        obs = {f"obs/{i}": x for i, x in enumerate(named.pop("obs"))}
        return obs | {f"extras/{key}": x for key, x in named.pop("extras").items()} | named


class Columns:
    """A queue of fragments' columns, the oldest first."""

    def __init__(self, saved: Mapping[str, np.ndarray] | None = None) -> None:
        """`saved` is what `arrays()` gave."""
        self._fragments: list[Fragment] = []
        self.width = 0
        if saved:
            obs = tuple(saved[f"obs/{i}"] for i in range(len(part_of(saved, "obs/"))))
            own = {name: x for name, x in saved.items() if "/" not in name}
            self.add(Fragment(obs=obs, extras=part_of(saved, "extras/"), **own))

    def add(self, fragment: Fragment) -> None:
        self._fragments.append(fragment)
        self.width += fragment.width

    def take(self, count: int) -> Fragment | None:
        """So many, or None if it has fewer."""
        if not 0 < count <= self.width:
            return None
        whole = join(self._fragments)
        self.width -= count
        self._fragments = [whole.columns(slice(count, None))] if self.width else []
        return whole.columns(slice(count)) if self.width else whole

    def arrays(self) -> dict[str, np.ndarray]:
        return join(self._fragments).arrays() if self.width else {}


def part_of(arrays: Mapping[str, Any], prefix: str) -> dict[str, Any]:
    """Those whose names begin with `prefix`, without it."""
    return {name.removeprefix(prefix): x for name, x in arrays.items() if name.startswith(prefix)}


def join(fragments: Sequence[Fragment]) -> Fragment:
    """Side by side."""
    if len(fragments) == 1:
        return fragments[0]
    return _map(fragments, lambda *x: np.concatenate(x, 1), lambda *x: np.concatenate(x))


def _map(
    fragments: Sequence[Fragment], on_rows: Callable[..., Any], on_columns: Callable[..., Any]
) -> Fragment:
    """Each array is what one of the two functions makes of that array of every fragment."""
    fields: dict[str, Any] = {}
    for name in Fragment._fields:
        values = [getattr(fragment, name) for fragment in fragments]
        if name == "obs":
            fields[name] = tuple(map(on_rows, *values))
        elif name == "extras":
            fields[name] = {key: on_rows(*(x[key] for x in values)) for key in values[0]}
        else:
            fields[name] = (on_columns if name in ("state", "env_id") else on_rows)(*values)
    return Fragment(**fields)

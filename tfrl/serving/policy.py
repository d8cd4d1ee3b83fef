"""Acting one step at a time, the same way whatever runs the model. NumPy only."""

import logging
import math
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from tfrl.base.errors import ConfigError, DataError
from tfrl.specs import profile
from tfrl.specs.description import Description, warn_if_far
from tfrl.specs.masks import with_flat_mask

Run = Callable[[str, Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]
# By their rows in a batch: an observation, a state, a reward and the action that was applied.
Requests = dict[int, tuple[Any, Any, Any, Any]]


class TrainedIn(NamedTuple):
    env: Any
    env_config: Mapping[str, Any]
    wrappers: Sequence[Any]
    is_trusted: bool  # Whether these are a config's in this process. A file's import nothing.


class Decided(NamedTuple):
    """One model's answer to some requests."""

    by: "Policy"
    rows: list[int]
    obs: list[np.ndarray]
    outputs: Mapping[str, np.ndarray]
    states: np.ndarray


class Policy:
    """A trained policy, which maps raw observations to actions. Get one from `load_policy`.

    It keeps no state between calls, so one policy can play many episodes at once.
    """

    def __init__(self, description: Description, run: Run, graph: Any = None) -> None:
        """`run(signature, inputs)` calls one of the export's signatures on batch-first arrays.

        `graph()` gives the greedy one as a `keras_layer.Graph`, if TensorFlow runs it here.
        """
        self.description, self.run, self._graph = description, run, graph
        self.observation_space = description.task.obs.space
        self.action_space = description.task.action.space
        self.trained_in = TrainedIn(
            description.env, description.env_config, description.wrappers, is_trusted=False
        )
        self.version: int | None = None  # Of its export.
        self._random = np.random.default_rng()
        self._asked: float | None = None  # The last `target_return`, to warn of each only once.
        self._blank = np.zeros(description.state_size, np.float32)
        self._far = description.far_bounds()  # Emptied by the one warning.
        self._log: Any = None

    def seed(self, seed: int | None) -> None:
        """Seeds the sampling of actions, which makes sampled play reproducible."""
        self._random = np.random.default_rng(seed)

    def act(
        self,
        obs: Any,
        state: Any = None,
        *,
        reward: float | None = None,
        explore: bool | None = None,
        prev_action: Any = None,
        prev_prob: float | None = None,
        target_return: float | None = None,
    ) -> tuple[Any, np.ndarray]:
        """Chooses an action.

        Args:
          obs: One observation, as the environment returned it. A policy that was learned from named
            columns takes them by name, or as a vector in their order.
          state: The state that the last call returned. None starts an episode.
          reward: The reward for the last action. It is needed with `model.use_prev_reward`, by a
            Decision Transformer, and to learn from a decision log.
          explore: True samples the action, and False takes the most likely one. By default, the
            policy acts in the way that its run chose (`description.acts`).
          prev_action: The action that was really applied, if it differs from the last call's.
          prev_prob: The probability with which you chose that action, for a decision log.
          target_return: The return to ask a Decision Transformer for.

        Returns:
          The action, and the state to pass to the next call.

        Raises:
          DataError: `obs` or `state` is invalid, or a needed `reward` is missing.
          ConfigError: `target_return` is given, but this is not a Decision Transformer.
        """
        requests = {0: (obs, state, reward, prev_action)}
        actions, states = self._answer(requests, [prev_prob], explore, target_return)
        return actions[0], states[0]

    def act_batch(
        self,
        observations: Sequence[Any],
        states: Sequence[Any],
        rewards: Sequence[float | None] | None = None,
        *,
        explore: bool | None = None,
        prev_actions: Sequence[Any] | None = None,
        prev_probs: Sequence[float | None] | None = None,
        target_return: float | None = None,
    ) -> tuple[list[Any], list[np.ndarray]]:
        """Acts in many episodes with one call to the model, or one to each version on a server.

        Each list has an entry for each episode, which is what `act` takes for it, None included.

        Returns:
          The actions, and the states to pass to the next call.

        Raises:
          DataError: The lists differ in length, or an entry is invalid. The message has its index.
        """
        lists = {"observations": observations, "states": states, "rewards": rewards}
        *each, probs = _columns(lists | {"prev_actions": prev_actions, "prev_probs": prev_probs})
        requests = dict(enumerate(zip(*each, strict=True)))
        return self._answer(requests, probs, explore, target_return) if requests else ([], [])

    def finish(
        self,
        obs: Any,
        state: Any,
        reward: float | None,
        terminated: bool,
        *,
        prev_action: Any = None,
        prev_prob: float | None = None,
    ) -> None:
        """Ends an episode in the decision log. Without a log, it does nothing.

        Args:
          obs: The observation after the last action.
          state: The state that the last `act` returned.
          reward: The reward for the last action.
          terminated: True if the episode came to its own end, and False if it was cut off.
          prev_action: The action that was really applied, if it differs from the last call's.
          prev_prob: The probability with which you chose that action.

        Raises:
          DataError: `obs` is invalid, or `state` is None.
        """
        if not self._log:
            return
        if state is None:
            raise DataError(
                "`state` is None. Give `finish` what the episode's last `act` returned."
            )
        state, place = self._log.untagged(state)
        by, requests = self._owner(state), {0: (obs, state, reward, prev_action)}
        told = by._told(requests, [0], [prev_prob])
        leaves = by._stacked([self._observed(obs)])
        by.description.task.check(leaves, np.zeros(1, bool), may_wait=True)
        head = by.description, by.version, time.time(), [place], leaves
        self._log.add((*head, *told, None, None, bool(terminated)))

    def close(self) -> None:
        """Writes what is left of the decision log. A `with` block calls it at its end."""
        if self._log:
            self._log.flush()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def log_to(self, directory: Path) -> None:
        from tfrl.serving.decision_log import DecisionLog  # Arrow takes a while to load.

        self._log = DecisionLog(directory)

    def as_keras(self) -> Any:
        """Returns a Keras layer with a frozen copy of this policy, memory included.

        On a batch, `layer(obs, state=None, reward=None)` gives the greedy `(action, next_state)`.
        It also takes `is_first`, which marks the rows whose episodes start, and `target_return`.

        Raises:
          ConfigError: A server, LiteRT or ONNX runs this policy.
        """
        if not self._graph:
            raise ConfigError("`as_keras` needs a policy from a SavedModel, a run or a checkpoint.")
        from tfrl.serving.keras_layer import PolicyLayer

        if self.description.acts == "sampled":
            logging.getLogger("tfrl").warning(
                "This policy's run chose to sample its actions, but the layer acts greedily. "
                "Evaluate it with explore=False before you rely on it."
            )
        return PolicyLayer(self.description, self._graph())

    def _answer(
        self, requests: Requests, probs: Sequence[Any], explore: bool | None, target: float | None
    ) -> tuple[list[Any], list[np.ndarray]]:
        log, places = self._log, []
        for row, (obs, state, reward, applied) in requests.items():
            if log:
                state, place = log.untagged(state)
                places.append(place)
            requests[row] = self._observed(obs), state, reward, applied
        actions, states, records = [None] * len(requests), [self._blank] * len(requests), []
        for by, rows, obs, outputs, after in self._decide(requests, explore, target):
            layout = by.description.task.action
            leaves = [np.asarray(outputs[field.name]) for field in layout.fields]
            if log:
                own = tuple([places[row] for row in rows])
                head = by.description, by.version, time.time(), own, tuple(obs)
                told = by._told(requests, rows, probs)
                records.append((*head, *told, tuple(leaves), outputs.get("log_prob"), False))
                after = log.tagged(after, own)
            for row, action, state in zip(rows, layout.named_members(leaves), after, strict=True):
                actions[row], states[row] = action, state
        for record in records:  # Only now, so that a call that fails leaves nothing.
            log.add(record)
        return actions, states

    def _observed(self, obs: Any) -> Any:
        return obs

    def _owner(self, state: Any) -> "Policy":
        """The policy that gave a state."""
        return self

    def _told(self, requests: Requests, rows: list[int], probs: Sequence[Any]) -> tuple[Any, Any]:
        """For the log: the rewards, and what was said of the actions that earned them."""
        rewards, told = [], []
        for i, row in enumerate(rows):
            _, state, reward, applied = requests[row]
            rewards.append(
                math.nan if reward is None or state is None else _float("reward", reward)
            )
            if state is not None and (applied is not None or probs[row] is not None):
                leaves = None if applied is None else [x.copy() for x in self._applied(applied)]
                told.append((i, leaves, _probability(probs[row], self.description)))
        return tuple(rewards), tuple(told)

    def _decide(self, requests: Requests, explore: bool | None, target: Any) -> list[Decided]:
        about, rows = self.description, list(requests)
        try:
            leaves, inputs = self._inputs(list(requests.values()))
        except DataError:
            for row in rows if rows != [0] else ():
                try:
                    self._inputs([requests[row]])
                except DataError as error:
                    raise DataError(f"At index {row} of the batch: {error}") from None
            raise
        inputs |= {name: x.repeat(len(rows)) for name, x in self.asked_inputs(target).items()}
        explore = about.acts == "sampled" if explore is None else explore
        if explore:
            inputs["noise"] = self._random.random((len(rows), about.noise_size), np.float32)
        self._warn_if_far(inputs)
        outputs = self.run("sample" if explore else "serving_default", inputs)
        return [Decided(self, rows, leaves, outputs, outputs["next_state"])]

    def _stacked(self, observations: Sequence[Any]) -> list[np.ndarray]:
        about = self.description
        if about.role and about.role.mask_in_info:
            observations = [with_flat_mask(obs) for obs in observations]
        return about.task.obs.stacked(observations)

    def _inputs(self, requests: Sequence[Any]) -> tuple[list[np.ndarray], dict[str, np.ndarray]]:
        about, task = self.description, self.description.task
        observations, states, rewards, applied = zip(*requests, strict=True)
        leaves = self._stacked(observations)
        task.check(leaves, may_wait=about.role is not None)
        inputs = {field.name: leaf for field, leaf in zip(task.obs.fields, leaves, strict=True)}
        inputs["is_first"] = np.array([state is None for state in states])
        inputs["state"] = self._states(states, applied)
        inputs["reward"] = np.zeros(len(states), np.float32)
        for row, reward in enumerate(rewards if about.reads_reward else ()):
            if states[row] is not None and reward is None:
                raise DataError(
                    "This policy reads the last reward: pass `reward=` after an action."
                )
            inputs["reward"][row] = 0.0 if states[row] is None else _finite("reward", reward)
        return leaves, inputs

    def asked_inputs(self, target_return: float | None) -> dict[str, np.ndarray]:
        """A Decision Transformer's further input, for one row."""
        about = self.description
        if "target_return" not in about.extra_inputs:
            if target_return is not None:
                raise ConfigError(
                    f"`target_return` is for a Decision Transformer, not {about.algo}."
                )
            return {}
        asked = about.extra_inputs["target_return"] if target_return is None else target_return
        number = _finite("target_return", asked)
        if about.return_range and asked != self._asked:
            self._asked = asked
            warn_if_far(number, about.return_range)
        return {"target_return": np.array([number], np.float32)}

    def _states(self, states: Sequence[Any], applied: Sequence[Any]) -> np.ndarray:
        shape, task = self._blank.shape, self.description.task
        given = [self._blank if state is None else state for state in states]
        for state in given:
            if (state.shape if isinstance(state, np.ndarray) else np.shape(state)) != shape:
                raise DataError(
                    f"`state` has shape {np.shape(state)}, but this policy's has shape {shape}. "
                    "Pass what its last `act` returned, or None to start an episode."
                )
        rows = np.array(given, np.float32)
        for row, action in enumerate(applied):
            if action is not None and states[row] is not None:  # As the `override` signature does.
                leaves = [leaf[None] for leaf in self._applied(action)]
                rows[row, : task.action_size] = task.action_vector(leaves)[0]
        return rows

    def _applied(self, action: Any) -> list[np.ndarray]:
        layout = self.description.task.action
        leaves = layout.flatten(action)
        for field, leaf in zip(layout.fields, leaves, strict=True):
            field.check(leaf)
        return leaves

    def _warn_if_far(self, inputs: Mapping[str, np.ndarray]) -> None:
        for field, bottom, top in self._far:
            values = inputs[field.name]
            if np.count_nonzero(is_far := (values < bottom) | (values > top)):
                row, at = np.argwhere(is_far.reshape(len(values), -1))[0]
                low, _, high = (x[at] for x in self.description.input_ranges[field.name])
                logging.getLogger("tfrl").warning(
                    "The input %r is %g, far outside its range in training, %g to %g. The policy "
                    "may act badly. This is said once: `tfrl drift` checks a whole log.",
                    *(profile.names(field)[at], values[row].flat[at], low, high),
                )
                self._far = []
                return


def _columns(lists: Mapping[str, Any]) -> list[Sequence[Any]]:
    """`act_batch`'s lists, with None for each entry of one that is left out."""
    for name, given in lists.items():
        is_optional = given is None and name not in ("observations", "states")
        is_array = isinstance(given, np.ndarray) and given.ndim
        if not (is_optional or is_array or isinstance(given, list | tuple)):
            raise DataError(f"`{name}` must be a list, not a {type(given).__name__}.")
    lengths = {name: len(x) for name, x in lists.items() if x is not None}
    if len(set(lengths.values())) > 1:
        raise DataError(f"Each list needs an entry for each episode, but they have {lengths}.")
    return [[None] * lengths["states"] if x is None else list(x) for x in lists.values()]


def _float(name: str, value: Any) -> float:
    try:
        return value if type(value) is float else float(np.asarray(value).item())
    except (TypeError, ValueError):
        raise DataError(f"`{name}` must be one finite number, not {value!r}.") from None


def _finite(name: str, value: Any) -> float:
    if not abs(number := _float(name, value)) < 3.4e38:
        raise DataError(f"`{name}` must be one finite number, not {value!r}.")
    return number


def _probability(value: Any, about: Description) -> float:
    if value is None:
        return math.nan
    if (
        not 0
        < (number := _finite("prev_prob", value))
        <= (math.inf if about.task.continuous else 1)
    ):
        raise DataError(f"`prev_prob` is {value!r}, which is no probability of an action taken.")
    return number

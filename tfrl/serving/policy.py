"""Acting one step at a time, the same way whatever runs the model. NumPy only."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from tfrl.base.errors import ConfigError, DataError
from tfrl.specs.description import Description, warn_if_far
from tfrl.specs.masks import with_flat_mask

Run = Callable[[str, Mapping[str, np.ndarray]], Mapping[str, np.ndarray]]


class TrainedIn(NamedTuple):
    env: Any
    env_config: Mapping[str, Any]
    wrappers: Sequence[Any]
    is_trusted: bool  # Whether these are a config's in this process. A file's import nothing.


class Policy:
    """A trained policy, which maps raw observations to actions. Get one from `load_policy`.

    It keeps no state between calls, so one policy can play many episodes at once.
    """

    def __init__(self, description: Description, run: Run) -> None:
        """`run(signature, inputs)` calls one of the export's signatures on batch-first arrays."""
        self.description, self.run = description, run
        self.observation_space = description.task.obs.space
        self.action_space = description.task.action.space
        self.trained_in = TrainedIn(
            description.env, description.env_config, description.wrappers, is_trusted=False
        )
        self._random = np.random.default_rng()
        self._asked: float | None = None  # The last `target_return`, to warn of each only once.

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
        target_return: float | None = None,
    ) -> tuple[Any, np.ndarray]:
        """Chooses an action.

        Args:
          obs: One observation, as the environment returned it. A policy that was learned from named
            columns takes them by name, or as a vector in their order.
          state: The state that the last call returned. None starts an episode.
          reward: The reward for the last action. It is needed only with `model.use_prev_reward`,
            and by a Decision Transformer.
          explore: True samples the action, and False takes the most likely one. By default, the
            policy acts in the way that scored better in its run (`description.acts`).
          prev_action: The action that was really applied, if it differs from the last call's.
          target_return: The return to ask a Decision Transformer for.

        Returns:
          The action, and the state to pass to the next call.

        Raises:
          DataError: `obs` or `state` is invalid, or a needed `reward` is missing.
          ConfigError: `target_return` is given, but this is not a Decision Transformer.
        """
        about, task = self.description, self.description.task
        obs = with_flat_mask(obs) if about.role and about.role.mask_in_info else obs
        leaves = [leaf[None] for leaf in task.obs.flatten(obs)]
        task.check(leaves, may_wait=about.role is not None)
        inputs = {field.name: leaf for field, leaf in zip(task.obs.fields, leaves, strict=True)}
        inputs["is_first"] = np.array([state is None])
        inputs["state"] = self._state(state, prev_action)

        needs_reward = about.reads_reward and state is not None
        if needs_reward and reward is None:
            raise DataError("This policy reads the last reward: pass `reward=` after an action.")
        inputs["reward"] = _number("reward", reward if needs_reward else 0.0)
        inputs |= self.asked_inputs(target_return)
        explore = about.acts == "sampled" if explore is None else explore
        if explore:
            inputs["noise"] = self._random.random((1, about.noise_size), np.float32)

        outputs = self.run("sample" if explore else "serving_default", inputs)
        action = task.action.member([outputs[field.name][0] for field in task.action.fields])
        return action, outputs["next_state"][0]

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
        number = _number("target_return", asked)
        if about.return_range and asked != self._asked:
            self._asked = asked
            warn_if_far(number.item(), about.return_range)
        return {"target_return": number}

    def _state(self, state: Any, prev_action: Any) -> np.ndarray:
        size, task = self.description.state_size, self.description.task
        if state is None:
            return np.zeros((1, size), np.float32)
        if np.shape(state) != (size,):
            raise DataError(
                f"`state` has shape {np.shape(state)}, but this policy's has shape {(size,)}. "
                "Pass what its last `act` returned, or None to start an episode."
            )
        row = np.array(state, np.float32)[None]
        if prev_action is not None:  # As the `override` signature does, but with any other too.
            leaves = task.action.flatten(prev_action)
            for field, leaf in zip(task.action.fields, leaves, strict=True):
                field.check(leaf)
            row[:, : task.action_size] = task.action_vector([leaf[None] for leaf in leaves])
        return row


def _number(name: str, value: Any) -> np.ndarray:
    try:
        number = float(np.asarray(value).item())
    except (TypeError, ValueError):
        number = math.nan
    if not abs(number) < 3.4e38:
        raise DataError(f"`{name}` must be one finite number, not {value!r}.")
    return np.array([number], np.float32)

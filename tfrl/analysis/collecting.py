"""Recording a policy's or a controller's episodes as a Minari data set."""

import copy
import dataclasses
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from tfrl.analysis.evaluation import open_policy
from tfrl.base import files
from tfrl.base.errors import require_at_least
from tfrl.configs import sharing
from tfrl.configs.wrappers import parts
from tfrl.datasets.readers import minari_sets
from tfrl.envs.making import close_env
from tfrl.envs.named import AsLogged
from tfrl.envs.playing import Recorder, play_one
from tfrl.serving.policy import Policy
from tfrl.specs.spaces import Layout
from tfrl.specs.task import Task


def collect(
    policy: Any,
    out: str | Path,
    episodes: int = 100,
    *,
    env: Any = None,
    env_config: Mapping[str, Any] | None = None,
    wrappers: Sequence[Any] | None = None,
    seed: int | None = None,
    max_steps: int = 100_000,
    shared_keys: Collection[str] = (),
    **options: Any,
) -> list[float]:
    """Plays as `evaluate` does, writes each episode into `out`, and gives the returns.

    Text in the environment's arguments is recorded only under `shared_keys`, or the run's own.
    """
    require_at_least(episodes=(episodes, 1), seed=(seed or 0, 0))
    out = Path(out).expanduser()
    minari_sets.require_new(out)
    files.require_writable(out, "out")
    actor, instance = open_policy(policy, env, env_config, wrappers)
    if is_fitted := isinstance(instance, AsLogged):  # The recording has the simulator's spaces.
        instance = instance.env
    returns, probs = [], list[float]()
    if is_policy := isinstance(actor, Policy):  # A controller does not say how sure it was.
        actor = _noting(actor, probs)

    def recordings(task: Task) -> Iterator[minari_sets.Recording]:
        actor.seed(seed)
        for i in range(episodes):
            own_seed, recorder = None if seed is None else seed + i, Recorder(instance, task)
            played = AsLogged(recorder, actor.description.task, task) if is_fitted else recorder
            returns.append(play_one(actor, played, own_seed, max_steps, **options).reward)
            rewards = np.array(recorder.rewards)
            obs, actions = _stack(task.obs, recorder.obs), _stack(task.action, recorder.actions)
            chances = np.array(probs) if is_policy else None
            probs.clear()
            ending = recorder.terminated, own_seed, chances
            yield minari_sets.Recording(obs, actions, rewards, *ending)

    try:
        # What a policy does not read may not be numbers.
        task = actor.description.task.as_seen_in(instance) if is_policy else Task.of(instance)
        given, keys = [env_config, wrappers], list(shared_keys)
        if is_policy:
            given += [actor.trained_in.env_config, actor.trained_in.wrappers]
            keys += _shared_by(actor)
        spec = _shareable(getattr(instance, "spec", None), keys, given)
        minari_sets.write(out, recordings(task), task.obs.space, task.action.space, spec)
    finally:
        close_env(instance)
    return returns


def _noting(policy: Policy, probs: list[float]) -> Policy:
    """A copy that appends the probability of each action that it takes.

    A greedy one is certain. A continuous sample has its density in the action's own units, before
    it is clipped.
    """

    def run(signature: str, inputs: Any) -> Any:
        outputs = policy.run(signature, inputs)
        log_probs = outputs.get("log_prob")
        probs.append(
            1.0 if log_probs is None else policy.description.probabilities(log_probs).item()
        )
        return outputs

    noting = copy.copy(policy)
    noting.run = run
    return noting


def _shared_by(policy: Policy) -> list[str]:
    """The keys whose text the policy's description has, which are those that its run shares."""
    about = policy.description
    arguments = [about.env_config, *(parts(wrapper)[1] for wrapper in about.wrappers)]
    found = [(key, x) for key, x in sharing.leaves(arguments) if isinstance(x, str)]
    return [key for key, _ in found if (key, sharing.WITHHELD) not in found]


def _shareable(spec: Any, keys: list[str], given: Any) -> Any:
    """Minari stores the spec, with the arguments of the environment and of its wrappers."""
    if not isinstance(spec, gymnasium.envs.registration.EnvSpec):
        return None

    def without_text(arguments: Any) -> Any:
        values = {"env_config": arguments, "shared_keys": keys}
        return sharing.shared(values)["env_config"]

    # An id's own arguments, such as its game, are no secret, unless they were made from the given.
    texts = [str(x) for _, x in sharing.leaves(given) if not isinstance(x, int | float | None)]
    own = {
        key: value
        for key, value in getattr(gymnasium.registry.get(spec.id), "kwargs", {}).items()
        if repr(value) == repr(spec.kwargs.get(key))
        and not any(x in str(value) for x in texts if x)
    }
    wrappers = [
        dataclasses.replace(x, kwargs=without_text(x.kwargs)) for x in spec.additional_wrappers
    ]
    kwargs = without_text(spec.kwargs) | own
    return dataclasses.replace(spec, kwargs=kwargs, additional_wrappers=tuple(wrappers))


def _stack(layout: Layout, rows: list[Any]) -> Any:
    columns = zip(layout.fields, zip(*rows, strict=True), strict=True)
    return layout.nest([np.array(column, field.space.dtype) for field, column in columns])

"""RLlib's `Algorithm`, over tfrl's."""

import functools
import logging
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Self

import gymnasium
import numpy as np

import tfrl
from tfrl.base.errors import DataError
from tfrl.compat.rllib import callbacks, checkpoints, lacking, results
from tfrl.compat.rllib.builder import BUILDERS, CLASSES, AlgorithmConfig
from tfrl.compat.rllib.defaulted import Defaulted
from tfrl.compat.rllib.translate import find_algorithm
from tfrl.configs import continuing, plain
from tfrl.configs.common import Config
from tfrl.envs import probe
from tfrl.envs.making import EnvContext, find_env, make_env
from tfrl.storage import checkpoint, migrations
from tfrl.training import setup

_log = logging.getLogger("tfrl")
# Arguments of RLlib's `compute_single_action` that change nothing here.
_IDLE_OPTIONS = {"info", "episode", "timestep", "clip_action", "unsquash_action"}
_EVALUATION = ("evaluation_interval", "evaluation_episodes", "evaluation_max_steps")


class _Lent(gymnasium.Wrapper):
    def close(self) -> None:
        """Training goes on in it."""


class Algorithm:
    """Trains with an RLlib config. Other attributes are those of `self.tfrl`, tfrl's own."""

    name: ClassVar[str]

    def __init__(
        self,
        config: AlgorithmConfig | Mapping[str, Any] | None = None,
        env: Any = None,
        logger_creator: Any = None,
        *,
        from_checkpoint: str | Path | None = None,
    ) -> None:
        builder = BUILDERS[self.name].of(config)
        self.config = builder.copy() if env is None else builder.copy().environment(env)
        if logger_creator is not None:
            self.config["logger_creator"] = logger_creator  # To be reported, like the key.
        self._translation = self.config.translate(self.name)
        builder.report(self._translation)
        self._settings = self._translation.config()
        hooks = self._translation.callbacks
        self.callbacks = hooks and hooks()
        saved = None if from_checkpoint is None else checkpoints.read(from_checkpoint)
        self.tfrl = self._build(saved)

    @classmethod
    def from_checkpoint(cls, checkpoint: Any, **changes: Any) -> "Algorithm":
        """Goes on from a checkpoint with the config that it was saved with, and any keys changed.

        This imports the environment and classes that the config names: trust it like a script.
        """
        saved = checkpoints.read(checkpoint)
        name = getattr(cls, "name", saved.config["algo"])
        config = BUILDERS[name].from_dict(checkpoints.read_config(saved.path))
        if saved.team:
            config.update_from_dict(
                {k: saved.config[k] or None for k in ("policies", "policies_to_train")}
            )
        plain.refuse_unsaved(config.update_from_dict(changes).to_dict())
        return get_algorithm_class(name)(config, from_checkpoint=saved.path)

    @classmethod
    def get_default_config(cls) -> AlgorithmConfig:
        return BUILDERS[cls.name]()

    def _build(self, saved: checkpoint.Checkpoint | None) -> Any:
        config = self._going_on(saved) if saved else self._settings
        self._policy: Any = None
        if self._translation.evaluation:  # `train` then evaluates, in place of tfrl's own loop.
            fields = type(config).model_fields
            unset = {key: fields[key].default for key in _EVALUATION}
            config = config.replace(**unset, evaluation_env_config={})
            find_env(self._translation.evaluation.get("env", config.env))
        hooks = self._translation.callbacks
        if hooks and config.online:
            config = config.replace(info_metrics=(*config.online.info_metrics, callbacks.METRICS))
        wrap = functools.partial(callbacks.watched, cls=hooks) if hooks else None
        algorithm = (
            setup.resume_from(saved, config, wrap) if saved else setup.build(config, wrap=wrap)
        )
        self._start = algorithm.stats.to_json()
        return algorithm

    def _going_on(self, saved: checkpoint.Checkpoint) -> Config:
        """The translation's wrappers and activation give way to those that the weights need."""
        config, trained = self._settings, saved.config["model"]["activation"]
        if trained != config.model.activation:
            _log.warning("The checkpoint's weights were trained with %s, which stays.", trained)
        if "wrappers" not in self.config.to_dict():
            config = config.replace(wrappers=plain.with_types(saved.config.get("wrappers", ())))
        return config.replace(model=config.model.replace(activation=trained))

    def __getattr__(self, name: str) -> Any:
        if "tfrl" not in vars(self):
            raise AttributeError(name)
        if name in lacking.INSTEAD or not hasattr(self.tfrl, name):
            raise lacking.attribute("Algorithm", name, [*dir(self), *dir(self.tfrl)])
        return getattr(self.tfrl, name)

    @property
    def iteration(self) -> int:
        return self.tfrl.stats.iterations

    training_iteration = iteration

    def train(self) -> dict[str, Any]:
        """One iteration. The result has RLlib's nested keys as well as tfrl's flat ones."""
        before = self.tfrl.stats.to_json()
        flat = self.tfrl.train()
        recent, trained = self.tfrl.stats.to_json()["recent"], flat["timesteps_total"]
        if self.name in ("dqn", "apex", "sac"):
            trained = self.tfrl.policies.updates * self.tfrl.config.batch_rows
        result = results.with_rllib_keys(
            flat, self._start, before, recent, trained, [*self.tfrl.team]
        )
        online = self._settings.online
        interval = self._translation.evaluation and online and online.evaluation_interval
        if interval and self.iteration % interval == 0:
            result["evaluation"] = scores = self.evaluate()["evaluation"]
            result |= {f"evaluation/{k}": x for k, x in scores.items() if isinstance(x, float)}
        result = lacking.explained("result", result)
        result["config"] = self._plain_config()
        callbacks.bind(self.callbacks, "on_train_result")(
            algorithm=self, trainer=self, result=result
        )
        return result

    step = train

    def _plain_config(self) -> dict[str, Any]:
        """Plain values, so that a result can be written as JSON."""
        values = checkpoints.storable(self.config.to_dict())
        read = self.config.copy().__getitem__
        model = Defaulted(values.get("model") or {}, lambda key: read(f"model.{key}"))
        return Defaulted(values | {"model": model}, read)

    def get_config(self) -> AlgorithmConfig:
        return self.config

    def evaluate(self) -> dict[str, Any]:
        """Plays `evaluation_duration` episodes now, as `evaluation_config` says."""
        settings, online = self._settings.online or self._settings.offline, self._settings.online
        assert settings
        env_config = settings.env_config | (online.evaluation_env_config if online else {})
        max_steps = online.evaluation_max_steps if online else 10_000
        options: dict[str, Any] = {"explore": False, "max_steps": max_steps}
        options |= self._translation.evaluation
        play = functools.partial(
            tfrl.evaluate, self.tfrl.policy, settings.evaluation_episodes, **options
        )
        if self.tfrl.workers and env_config == settings.env_config and self._has_only_one_env():
            scores = self.tfrl.workers.lend_env(
                lambda env: play(env=lambda _: _Lent(env), wrappers=())
            )
        else:
            scores = play(env_config=env_config)
        scores = results.evaluation_keys(scores)
        # Newer versions dropped the outer key.
        return lacking.explained("evaluation", scores | {"evaluation": dict(scores)})

    def _has_only_one_env(self) -> bool:
        """Whether the simulator allows no other copy than the one that is being trained in."""
        workers, settings = self.tfrl.workers, self._settings
        own = workers.local_envs() if workers else []
        if len(own) != 1 or not isinstance(own[0], gymnasium.Env):
            return False
        make = functools.partial(make_env, find_env(settings.env), EnvContext(settings.env_config))
        return bool(probe.second_copy(own[0], make).problem)

    def compute_single_action(
        self,
        observation: Any = None,
        state: Sequence[Any] | None = None,
        *,
        prev_action: Any = None,
        prev_reward: float | None = None,
        explore: bool | None = None,
        full_fetch: bool = False,
        input_dict: Mapping[str, Any] | None = None,
        policy_id: str = results.POLICY,
        **options: Any,
    ) -> Any:
        """An action, or with a `state` or `full_fetch`, `(action, state, {})`.

        A memory needs `state`: `get_policy().get_initial_state()`, then what the last call gave.
        A Decision Transformer takes an `input_dict` instead, and gives all three.
        """
        policy = self.get_policy(policy_id)
        if (input_dict is None) == (self.name == "dt"):
            raise DataError(
                "DT, and only DT, acts on `input_dict=algo.get_initial_input_dict(obs)`."
            )
        if input_dict is not None:
            return policy.compute_single_action(input_dict=input_dict)
        outputs = policy.compute_single_action(
            observation,
            state,
            prev_action=prev_action,
            prev_reward=prev_reward,
            explore=explore,
            **options,
        )
        return outputs if full_fetch or (state is not None and len(state)) else outputs[0]

    compute_action = compute_single_action

    def compute_actions(self, observations: Mapping[Any, Any], **options: Any) -> dict[Any, Any]:
        """An action for each observation, under the same key."""
        if not isinstance(observations, Mapping) or "state" in options:
            raise DataError(
                "`compute_actions` takes a dict of observations, and no state. Otherwise call "
                "`compute_single_action` for each."
            )
        return {key: self.compute_action(obs, **options) for key, obs in observations.items()}

    def get_initial_input_dict(self, observation: Any) -> Any:
        return self.get_policy().get_initial_input_dict(observation)

    def get_next_input_dict(self, *args: Any, **kwargs: Any) -> Any:
        return self.get_policy().get_next_input_dict(*args, **kwargs)

    def get_policy(self, policy_id: str = results.POLICY) -> Any:
        names = self._policy_ids()
        if policy_id not in names and (policy_id != results.POLICY or len(names) > 1):
            raise DataError(f"There is no policy {policy_id!r}: tfrl trains {names}.")
        if self.tfrl.team:
            return Policy(self, policy_id if policy_id in names else names[0])
        if self._policy is None and self.name == "dt":
            from tfrl.compat.rllib.dt_policy import DTPolicy  # It needs TensorFlow.

            task = self.tfrl.network.task
            spaces = task.obs.space, task.action.space
            self._policy = DTPolicy(*spaces, self.config, self.tfrl.learner)
        return self._policy or Policy(self)

    def _policy_ids(self) -> list[str]:
        return [role.name for role in self.tfrl.team] or [results.POLICY]

    def get_weights(self, policies: Any = None) -> dict[str, dict[str, np.ndarray]]:
        names = [policies] if isinstance(policies, str) else policies or self._policy_ids()
        each = {name: self.get_policy(name) for name in names}
        return {k: (x if self.tfrl.team else self.tfrl).get_weights() for k, x in each.items()}

    def set_weights(self, weights: Mapping[str, Any]) -> None:
        if not self.tfrl.team:
            self.tfrl.set_weights(weights.get(results.POLICY, weights))
        for name in weights if self.tfrl.team else ():
            self.get_policy(name).set_weights(weights[name])

    def foreach_env(self, fn: Callable[[Any], Any]) -> list[Any]:
        return self.tfrl.foreach_env(lambda env: fn(callbacks.unwatched(env)))

    def save(self, checkpoint_dir: str | Path | None = None) -> checkpoints.Saved:
        """Writes `checkpoint_<iteration>`, by default in a new temporary directory."""
        parent = checkpoint_dir or tempfile.mkdtemp(prefix="tfrl-checkpoint-")
        path = checkpoints.numbered(parent, self.iteration)
        self.save_checkpoint(path)
        return checkpoints.Saved(path)

    def save_to_path(self, path: str | Path | None = None) -> str:
        """Writes into this very directory, by default a new temporary one, and gives its path."""
        path = Path(path or tempfile.mkdtemp(prefix="tfrl-checkpoint-")).expanduser().absolute()
        self.save_checkpoint(path)
        return str(path)

    def save_checkpoint(self, checkpoint_dir: str | Path) -> None:
        """Writes into this very directory, as Tune asks."""
        checkpoints.write_config(Path(checkpoint_dir).expanduser(), self.config.to_dict())
        self.tfrl.save(checkpoint_dir)

    def restore(self, checkpoint_path: Any) -> None:
        """Goes on from a checkpoint, with this algorithm's config. The workers start anew."""
        from tfrl.ops import weights  # It needs TensorFlow.

        # The new workers need the old ones' CPUs, so all is checked before those stop.
        saved = checkpoints.read(checkpoint_path)
        setup.require_same_algo(saved, self._settings)
        new, own = continuing.resumed(self._going_on(saved), saved.config), self.tfrl
        # A checkpoint that brings its own way to read pictures cannot be compared with this one.
        if len({(repr(x.wrappers), x.model.image_encoder) for x in (new, own.config)}) == 1:
            saved.task.require_match(own.network.task, "the environment")
            groups = {"model": own.policies.weights, "learner": own.policies.variables}
            for group, named in groups.items():
                weights.require_fit(named, migrations.with_statistics(saved.arrays(group), named))
        self.tfrl.stop()
        self.tfrl = self._build(saved)

    def restore_from_path(self, path: Any) -> None:
        self.restore(path)

    load_checkpoint = restore_from_path

    def cleanup(self) -> None:
        self.tfrl.stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.tfrl.stop()


class Policy:
    """What `get_policy()` gives."""

    def __init__(self, algorithm: Algorithm, name: str | None = None) -> None:
        """`name` is that of one policy of a team."""
        self._algorithm, self._name, self.config = algorithm, name, algorithm.config.to_dict()
        self._prefix = f"policies/{name}/" if name else ""
        self.observation_space = self._acting().observation_space
        self.action_space = self._acting().action_space

    def _acting(self) -> Any:
        policy = self._algorithm.policy
        return policy.policies[self._name] if self._name else policy

    def __getattr__(self, name: str) -> Any:
        raise lacking.attribute("Policy", name, dir(self))

    def is_recurrent(self) -> bool:
        return self._algorithm.tfrl.config.model.has_memory

    def get_initial_state(self) -> list[np.ndarray]:
        """tfrl's one opaque vector, then a number that is 1 once the episode has begun."""
        size = self._acting().description.state_size
        return [np.zeros(size + 1, np.float32)] if self.is_recurrent() else []

    def compute_single_action(
        self,
        obs: Any,
        state: Sequence[Any] | None = None,
        *,
        prev_action: Any = None,
        prev_reward: float | None = None,
        explore: bool | None = None,
        **options: Any,
    ) -> tuple[Any, list[np.ndarray], dict[str, Any]]:
        """`explore` is by default the config's. Zeros of any shape start an episode."""
        if unknown := options.keys() - _IDLE_OPTIONS:
            raise DataError(f"`compute_single_action` takes no `{min(unknown)}`; leave it out.")
        if options.get("unsquash_action") is False:
            raise DataError("Actions always come in the space's units: drop `unsquash_action`.")
        parts = [] if state is None else list(state)
        if self.is_recurrent() and not parts:
            raise DataError(
                "This policy has a memory: pass `state=algo.get_policy().get_initial_state()` on "
                "an episode's first step, and after that the state that the last call returned."
            )
        begun = self.is_recurrent() and any(np.any(part) for part in parts)
        if begun and [np.shape(part) for part in parts] != [self.get_initial_state()[0].shape]:
            raise DataError("`state` is opaque: pass back the list that the last call returned.")
        action, after = self._acting().act(
            obs,
            parts[0][:-1] if begun else None,
            reward=prev_reward,
            prev_action=prev_action,
            explore=self._algorithm._translation.explore if explore is None else explore,
        )
        state = [np.append(after, np.float32(1))] if self.is_recurrent() else []
        return action, state, lacking.explained("dict of extra outputs", {})

    def compute_actions(
        self, obs_batch: Any, state_batches: Any = None, **options: Any
    ) -> tuple[np.ndarray, list[np.ndarray], dict[str, Any]]:
        if self.is_recurrent() or options.keys() - {"explore", "timestep"}:
            raise DataError("With a state or other inputs, call `compute_single_action` for each.")
        actions = [self.compute_single_action(obs, **options)[0] for obs in obs_batch]
        return np.array(actions), [], lacking.explained("dict of extra outputs", {})

    def get_weights(self) -> dict[str, np.ndarray]:
        every, prefix = self._algorithm.tfrl.get_weights(), self._prefix
        return {k.removeprefix(prefix): x for k, x in every.items() if k.startswith(prefix)}

    def set_weights(self, weights: Mapping[str, np.ndarray]) -> None:
        own, prefix = self._algorithm.tfrl, self._prefix
        others = {k: x for k, x in own.get_weights().items() if not k.startswith(prefix)}
        own.set_weights(others | {prefix + name: x for name, x in weights.items()})


CLASSES.update({name: type(name.upper(), (Algorithm,), {"name": name}) for name in BUILDERS})


def get_algorithm_class(name: str) -> type[Algorithm]:
    """The class for a name such as "PPO", to be called with `config=` and `env=`."""
    return CLASSES[find_algorithm(name)]

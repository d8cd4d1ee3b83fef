"""RLlib's Decision Transformer policy, over tfrl's network. K is `max_seq_len`.

Acting takes `obs` [K], `actions`, `returns_to_go` and `t` [K - 1], and the last of `rewards`.
A loss takes `obs`, `actions`, `t` and `attention_masks` [K], and `returns_to_go` [K + 1, 1].
"""

import logging
from collections.abc import Mapping
from typing import Any, cast

import numpy as np
import tensorflow as tf

from tfrl.algos.dt import DTLearner
from tfrl.base.errors import ConfigError, DataError
from tfrl.compat.rllib import lacking
from tfrl.compat.rllib.builder import AlgorithmConfig
from tfrl.compat.rllib.sample_batch import SampleBatch
from tfrl.compat.rllib.translate import translate
from tfrl.configs.models import resolve_model
from tfrl.configs.offline import DTSettings
from tfrl.datasets.sampling import Windows
from tfrl.envs.old_gym import convert_space
from tfrl.models.ensemble import ACTOR, Ensemble
from tfrl.ops import weights
from tfrl.ops.compiling import Compiled
from tfrl.ops.distributions import Categorical, Point
from tfrl.ops.losses import masked_mean
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task

_log = logging.getLogger("tfrl")


class DTPolicy:
    _settings: DTSettings

    def __init__(
        self,
        observation_space: Any,
        action_space: Any,
        config: AlgorithmConfig | Mapping[str, Any],
        learner: Any = None,
    ) -> None:
        """`config` is RLlib's. With an algorithm's `learner`, this acts with its network."""
        self.observation_space, self.action_space = observation_space, action_space
        self.config = config if isinstance(config, Mapping) else config.to_dict()
        self._task = Task(convert_space(observation_space), convert_space(action_space))
        self._obs, self._action = self._task.obs.fields[0], self._task.action.fields[0]
        if self._obs.path or self._action.path:
            raise ConfigError("RLlib's input dicts hold no nested spaces; use `tfrl.load_policy`.")
        self.dist_class = Categorical if self._action.is_discrete else Point
        self._is_own = learner is None
        if learner is None:
            translation = translate("dt", self.config)
            self._settings = cast(DTSettings, translation.config())
            for notice in translation.notices:
                _log.warning(notice)
            if self._settings.horizon is None:
                raise ConfigError("`horizon` must be given: it sizes the embedding of the step.")
            # There is no data to scale the inputs by.
            learner = self._new_learner(scales_obs=False, scales_returns=False)
        else:
            self._settings = learner.config
        self._use(learner)
        self.max_seq_len = self._settings.max_seq_len

    def __getattr__(self, name: str) -> Any:
        raise lacking.attribute("Policy", name, dir(self))

    def _new_learner(self, scales_obs: bool, scales_returns: bool) -> DTLearner:
        settings = self._settings.replace(
            model=resolve_model(self._settings.model),
            target_return=self._settings.target_return or 0.0,
            normalize_observations=scales_obs,
            normalize_rewards=scales_returns,
        )
        network = DTLearner.make_actor(settings, self._task)
        # tfrl's heads start at zero, where no input matters. RLlib's start small and random.
        random = np.random.default_rng(settings.seed)
        for head in filter(None, (network.action_head, network.obs_head, network.return_head)):
            head.kernels[-1].assign(random.normal(0, 0.02, head.kernels[-1].shape))
        return DTLearner(settings, network)

    def _use(self, learner: Any) -> None:
        self._learner, self.model = learner, learner.network
        self._random = np.random.default_rng(self._settings.seed)
        self._choose: dict[int, Compiled] = {}  # By the size of the batch.

    def get_initial_input_dict(self, observation: Any) -> SampleBatch:
        past = self.max_seq_len - 1
        if not past:
            raise ConfigError("Input dicts need a `max_seq_len` of 2 or more, to count the steps.")
        obs = np.zeros((past + 1, *self._obs.shape), self._obs.dtype)
        obs[-1] = self._obs.cast(observation)
        return SampleBatch(
            obs=obs,
            actions=np.zeros((past, *self._action.shape), self._action.dtype),
            returns_to_go=np.zeros(past, np.float32),
            rewards=np.zeros((), np.float32),
            t=np.full(past, -1, np.int32),
        )

    def get_next_input_dict(
        self,
        input_dict: Mapping[str, Any],
        action: Any,
        reward: float,
        next_obs: Any,
        extra: Mapping[str, Any],
    ) -> SampleBatch:
        """The window moved on by a step. `extra` is what came with `action`."""
        newest = {
            "obs": self._obs.cast(next_obs),
            "actions": self._action.cast(action),
            "returns_to_go": np.asarray(extra["returns_to_go"], np.float32).reshape(()),
            "t": np.asarray(input_dict["t"])[-1] + np.int32(1),
        }
        moved = {key: np.concatenate([input_dict[key][1:], x[None]]) for key, x in newest.items()}
        return SampleBatch(moved, rewards=np.asarray(reward, np.float32))

    def compute_actions_from_input_dict(
        self, input_dict: Mapping[str, Any], explore: Any = None, timestep: Any = None
    ) -> tuple[np.ndarray, list[Any], dict[str, np.ndarray]]:
        """Greedy actions for a batch of input dicts, `[]`, and the returns-to-go that it used."""
        target, past = self._settings.target_return, self.max_seq_len - 1
        if target is None:
            raise ConfigError("`target_return` must be given in order to act.")
        obs, actions, t, to_go, rewards = _columns(
            input_dict,
            obs=(past + 1, *self._obs.shape),
            actions=(past, *self._action.shape),
            t=(past,),
            returns_to_go=(past,),
            rewards=(),
        )
        step = t[:, -1] + 1
        newest = np.where(step == 0, target, to_go[:, -1] - rewards).astype(np.float32)
        windows = self._windows(
            obs,
            np.concatenate([actions, actions[:, -1:]], 1),  # Nothing attends to the last.
            np.column_stack([to_go, newest, newest]),
            np.column_stack([t, step]),
        )
        settings = self._settings
        choose = self._choose.setdefault(
            len(obs), Compiled(self._greedy, compile=settings.compile, xla=settings.xla)
        )
        return choose(windows).numpy(), [], {"returns_to_go": newest}

    def compute_single_action(self, *, input_dict: Mapping[str, Any]) -> tuple[Any, list, dict]:
        batch = {key: np.asarray(value)[None] for key, value in input_dict.items()}
        actions, state, extras = self.compute_actions_from_input_dict(batch)
        return actions[0], state, {key: value[0] for key, value in extras.items()}

    def _greedy(self, windows: Windows) -> tf.Tensor:
        learner, actions = self._learner, self.model.actions
        raw = learner.forward(learner.model, learner.prepare(windows, {})).policy.mode()
        return actions.to_tensors(actions.apply(raw[-1]))[0]

    def postprocess_trajectory(
        self, sample_batch: Any, other_agent_batches: Any = None, episode: Any = None
    ) -> Any:
        """Marks the last row, and no other, as the end: in `dones` too, its older name."""
        rows = len(next(iter(sample_batch.values())))
        for key in (SampleBatch.TERMINATEDS, SampleBatch.DONES):
            sample_batch[key] = np.arange(rows) == rows - 1
        return sample_batch

    def loss(self, model: Any, dist_class: Any, train_batch: Mapping[str, Any]) -> tf.Tensor:
        """The training loss, dropout included, as a mean over the steps that are not masked."""
        length = self.max_seq_len
        obs, actions, to_go, t, mask = _columns(
            train_batch,
            obs=(length, *self._obs.shape),
            actions=(length, *self._action.shape),
            returns_to_go=(length + 1, 1),
            t=(length,),
            attention_masks=(length,),
        )
        windows = self._windows(obs, actions, to_go[..., 0], np.where(mask > 0, t, -1))
        seed = tf.constant(self._random.integers(2**31, dtype=np.int32))
        windows = tf.nest.map_structure(tf.constant, windows)
        batch = self._learner.prepare(windows, {"dropout_seed": seed})
        terms = self._learner.loss(self._learner.forward(Ensemble({ACTOR: model}), batch), batch)
        return masked_mean(terms["loss"], batch.mask)

    def _windows(self, obs: Any, actions: Any, to_go: Any, t: Any) -> Windows:
        """From batch-first arrays, with K + 1 returns-to-go."""
        size, length = t.shape
        to_go = to_go.T.astype(np.float32)
        vectors = self._task.action_vector([actions.reshape(-1, *self._action.shape)])
        rows = Fragment.zeros(self._task, length, size, 0)._replace(
            obs=(obs.swapaxes(0, 1).astype(self._obs.dtype),),
            action=vectors.reshape(size, length, -1).swapaxes(0, 1),
            reward=to_go[:-1] - to_go[1:],
        )
        return Windows(rows, to_go[:-1], t.T.astype(np.int32))

    def get_weights(self) -> dict[str, np.ndarray]:
        return weights.get_weights(weights.named_variables(self.model))

    def set_weights(self, values: Mapping[str, np.ndarray]) -> None:
        learner = self._learner
        if self._is_own and values.keys() != weights.named_variables(self.model).keys():
            # A trained algorithm's weights bring the statistics that scale its inputs.
            owners = {name.split("/")[0] for name in values if "normalizer/" in name}
            learner = self._new_learner("encoder" in owners, "return_normalizer" in owners)
        weights.set_weights(weights.named_variables(learner.network), values)
        if learner is not self._learner:
            self._use(learner)


def _columns(batch: Mapping[str, Any], **shapes: tuple[int, ...]) -> list[np.ndarray]:
    """The named columns, each `[B, *shape]`."""
    arrays = []
    for key, shape in shapes.items():
        if key not in batch:
            raise DataError(f"The batch lacks {key!r}; it has {list(batch)}.")
        arrays.append(np.asarray(batch[key]))
        if arrays[-1].shape != (wanted := (*arrays[0].shape[:1], *shape)):
            raise DataError(
                f"{key!r} has shape {arrays[-1].shape}, but should have {wanted}: a batch first."
            )
    return arrays

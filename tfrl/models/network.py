"""Raw observation -> encoder -> core -> head, over sequences or one step at a time."""

from collections.abc import Sequence

import keras
import numpy as np
import tensorflow as tf

from tfrl.configs.models import ModelConfig
from tfrl.models.actor import Actor
from tfrl.models.change import Change
from tfrl.models.core import episode_steps, pack_state, sinusoids, unpack_state
from tfrl.models.encoder import Encoder
from tfrl.models.heads import Outputs, QHead, ValueHead
from tfrl.models.layers import build_core, make_core
from tfrl.models.mlp import MLP
from tfrl.models.normalizer import Normalizer, ReturnScale
from tfrl.ops.distributions import Distribution
from tfrl.specs.task import Task

_CLOCK = np.pi / 2 / 2.5 ** np.arange(8)  # Periods of 4 to 2,400 steps.


class Network(Actor):
    """An actor around any core, with the head that its algorithm gives it.

    Its state is `[B, state_size]`: the previous applied action, the last observation and the
    episode's step if they are inputs, then the core's packed state.
    """

    def __init__(
        self,
        task: Task,
        model: ModelConfig,
        head: keras.layers.Layer,
        *,
        normalize_observations: bool,
        normalize_rewards: bool,
    ) -> None:
        """`model` holds classes, not names: see `resolve_model`."""
        super().__init__(task)
        memory = model.memory_settings
        self.reads_action = bool(memory and memory.use_prev_action)
        self.reads_reward = bool(memory and memory.use_prev_reward)
        self.reads_step = bool(memory and memory.use_episode_step)
        self.has_shortcut = bool(memory and memory.shortcut)
        change = Change(task.obs, normalize_observations) if self.has_shortcut else None
        self.change = change if change and change.size else None
        self.last_obs = slice(task.action_size, task.action_size + (change.size if change else 0))
        self.core_offset = self.last_obs.stop + self.reads_step  # In the state.
        self.encoder = Encoder(task.obs, normalize_observations, model)
        scales_reward = self.reads_reward and normalize_observations
        self.reward_normalizer = Normalizer(()) if scales_reward else None
        self.return_scale = ReturnScale() if normalize_rewards else None
        self.torso = MLP(model.hidden, model.activation)
        self.core = make_core(memory) if memory else None
        self.head = head
        self.built = True
        self._create_variables()

    def _create_variables(self) -> None:
        obs = [tf.zeros([1, 1, *field.shape], field.dtype) for field in self.task.obs.fields]
        is_first, action = tf.ones([1, 1], tf.bool), tf.zeros([1, 1, self.task.action_size])
        self.state_size = self.core_offset
        own = tf.zeros([1, self.core_offset])
        features = self.core_inputs(obs, tf.zeros([1, 1]), is_first, action, own)
        if self.core:
            build_core(self.core, features.shape)
            state = self.core.initial_state(1)
            features, _ = self.core(features, is_first, state)
            self.state_size += pack_state(state).shape[1] if tf.nest.flatten(state) else 0
        features = self._head_inputs(features, obs, is_first, own)
        self.head.build(features.shape)
        policy = self.head.outputs(features, self.actions.legal(obs)).policy
        self.noise_size = policy.noise_size if policy else 0

    def unroll(
        self,
        obs: Sequence[tf.Tensor],
        reward: tf.Tensor,
        is_first: tf.Tensor,
        action: tf.Tensor,
        state: tf.Tensor,
    ) -> tuple[Outputs, tf.Tensor]:
        """Runs over `[T, B, ...]` rows from `state`. `action` is each row's raw action."""
        size, applied = self.task.action_size, self.actions.apply(action)
        previous = tf.concat([state[None, :, :size], applied[:-1]], 0)
        features, memory = self(obs, reward, is_first, previous, state)
        features = self._head_inputs(features, obs, is_first, state)
        outputs = self.head.outputs(features, self.actions.legal(obs))
        return outputs, tf.concat([applied[-1], *memory], 1)

    def next_policy(
        self, obs: Sequence[tf.Tensor], reward: tf.Tensor, is_first: tf.Tensor, state: tf.Tensor
    ) -> tuple[Distribution, list[tf.Tensor]]:
        previous = state[None, :, : self.task.action_size]
        features, memory = self(obs, reward[None], is_first[None], previous, state)
        features = self._head_inputs(features, obs, is_first[None], state)
        return self.head.outputs(features, self.actions.legal(obs)).policy, memory

    def call(
        self,
        obs: Sequence[tf.Tensor],
        reward: tf.Tensor,
        is_first: tf.Tensor,
        previous: tf.Tensor,
        state: tf.Tensor,
    ) -> tuple[tf.Tensor, list[tf.Tensor]]:
        """The core's outputs, `[T, B, D]`, and the next state's parts after the action."""
        features = self.core_inputs(obs, reward, is_first, previous, state)
        if not self.core:
            return features, []
        own = [self.change.halves(self.encoder.held(obs))[-1]] if self.change else []
        own += [self._steps(is_first, state)[-1, :, None] + 1] if self.reads_step else []
        initial = self.core.initial_state(1)
        if not tf.nest.flatten(initial):
            return self.core(features, is_first, initial)[0], own
        # A client may send anything, even NaN, as the state of an episode's first step.
        packed = state[:, self.core_offset :]
        packed = tf.where(is_first[0, :, None], pack_state(initial), packed)
        features, memory = self.core(features, is_first, unpack_state(packed, initial))
        return features, [*own, pack_state(memory)]

    def core_inputs(
        self,
        obs: Sequence[tf.Tensor],
        reward: tf.Tensor,
        is_first: tf.Tensor,
        previous: tf.Tensor,
        state: tf.Tensor,
    ) -> tf.Tensor:
        """What the core reads, `[T, B, F]`. `previous` is the action applied before each row."""
        parts, first = [self._seen(obs, is_first, state)], is_first[..., None]
        if self.reads_action:
            parts.append(tf.where(first, 0.0, self.actions.features(previous)))
        if self.reads_reward:
            reward = self.reward_normalizer(reward) if self.reward_normalizer else reward
            parts.append(tf.where(first, 0.0, reward[..., None]))
        if len(parts) > 1:  # Tells "none yet" from an action or a reward that encodes as zero.
            parts.append(tf.cast(first, tf.float32))
        if self.reads_step:
            parts.append(0.5 * sinusoids(self._steps(is_first, state), _CLOCK))
        return self.torso(tf.concat(parts, -1))

    def _seen(self, obs: Sequence[tf.Tensor], is_first: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        seen = self.encoder(obs)
        if not self.change:
            return seen
        change = self.change(self.encoder.held(obs), is_first, state[:, self.last_obs])
        return tf.concat([seen, change], -1)

    def _head_inputs(
        self, features: tf.Tensor, obs: Sequence[tf.Tensor], is_first: tf.Tensor, state: tf.Tensor
    ) -> tf.Tensor:
        """A head may read the observation past the memory too, as SAC's critics always do."""
        skips = self.core and (self.has_shortcut or getattr(self.head, "reads_obs", False))
        return tf.concat([features, self._seen(obs, is_first, state)], -1) if skips else features

    def _steps(self, is_first: tf.Tensor, state: tf.Tensor) -> tf.Tensor:
        return episode_steps(is_first, tf.where(is_first[0], 0.0, state[:, self.core_offset - 1]))

    def observe_inputs(
        self, obs: Sequence[tf.Tensor], reward: tf.Tensor, weights: tf.Tensor
    ) -> None:
        """Merges `[T, B]` rows into the statistics that standardise the inputs."""
        self.encoder.update(obs, weights)
        if self.change:
            self.change.update(obs, weights)
        if self.reward_normalizer:
            self.reward_normalizer.update(reward, weights)

    def is_seeded(self) -> tf.Tensor:
        """Whether the inputs' statistics have seen any data."""
        normalizers = [field.normalizer for field in self.encoder.fields] + [self.reward_normalizer]
        return tf.reduce_all([n.count.value > 0 for n in normalizers if n] or [True])

    def reward_scale(self, gamma: float) -> tf.Tensor:
        """Values and their targets are in units of this."""
        if isinstance(self.head, ValueHead):
            return tf.identity(self.head.std.value)
        if not self.return_scale:
            return tf.constant(1.0)
        return self.return_scale.scale(gamma) * getattr(self.head, "unit", 1.0)

    def explore(self, epsilon: float) -> None:
        if isinstance(self.head, QHead):
            self.head.epsilon.assign(epsilon)

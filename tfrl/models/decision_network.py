"""The Decision Transformer as a policy: whole windows to train on, and a step at a time to act."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tfrl.configs.offline import DTSettings
from tfrl.models.actor import Actor
from tfrl.models.core import pack_state, unpack_state
from tfrl.models.decision_transformer import DecisionTransformer, Tokens
from tfrl.models.encoder import Encoder
from tfrl.models.mlp import MLP
from tfrl.models.normalizer import Normalizer
from tfrl.ops.distributions import Distribution, Point
from tfrl.specs.task import Task

UNBOUNDED = np.float32(1e30)  # A range's end, until the network has seen data.


class Window(NamedTuple):
    """The last K steps, oldest first."""

    obs: tf.Tensor  # [B, K, F], encoded.
    returns_to_go: tf.Tensor  # [B, K], in the reward's units.
    actions: tf.Tensor  # [B, K, action_size], as applied.
    t: tf.Tensor  # [B, K] int32: the step of the episode, and negative before its start.


class Predictions(NamedTuple):
    policy: Any  # A distribution with batch shape [K, B].
    obs_error: tf.Tensor | None  # [K, B], squared, where its coefficient is positive.
    next_returns_to_go: tf.Tensor | None  # [K, B], scaled; likewise.


class DecisionNetwork(Actor):
    """Its state is the previous applied action, then the packed `Window`."""

    reads_reward = True

    def __init__(self, config: DTSettings, task: Task) -> None:
        """`config` has its `horizon` and `target_return`, which come from the data if not given."""
        super().__init__(task)
        assert config.horizon and config.target_return is not None
        model, self.length = config.model, config.max_seq_len
        self.extra_inputs = {"target_return": config.target_return}
        self.encoder = Encoder(task.obs, config.normalize_observations, model)
        self.return_normalizer = Normalizer(()) if config.normalize_rewards else None
        # The lowest and highest in the data: of returns-to-go, and of whole episodes' returns.
        widest = keras.initializers.Constant([-UNBOUNDED, UNBOUNDED])
        self.to_go_range = self.add_weight((2,), widest, trainable=False, name="to_go_range")
        self.return_range = self.add_weight((2,), widest, trainable=False, name="return_range")
        self.torso = MLP(model.hidden, model.activation)
        sizes = {"horizon", "embed_dim", "num_layers", "num_heads"}
        rates = {"embed_pdrop", "resid_pdrop", "attn_pdrop"}
        self.transformer = DecisionTransformer(**config.model_dump(include=sizes | rates))

        obs = [tf.zeros([self.length, 1, *field.shape], field.dtype) for field in task.obs.fields]
        self.obs_size = self.encoder(obs).shape[-1]

        def head(size: int) -> MLP:
            return MLP(model.head_hidden, model.activation, size, "zeros")

        self.action_head = head(self.actions.feature_size)
        self.obs_head = head(self.obs_size) if config.loss_coef_obs else None
        self.return_head = head(1) if config.loss_coef_returns_to_go else None
        self.built = True
        empty = self._empty()
        self.state_size = task.action_size + pack_state(empty).shape[1]
        actions = tf.zeros([self.length, 1, task.action_size])
        rows = tf.zeros([self.length, 1])
        self.noise_size = self(obs, rows, actions, tf.cast(rows, tf.int32)).policy.noise_size

    def call(
        self,
        obs: Sequence[tf.Tensor],
        returns_to_go: tf.Tensor,
        raw_actions: tf.Tensor,
        t: tf.Tensor,
        seed: tf.Tensor | None = None,
    ) -> Predictions:
        """Predicts at every step of `[K, B, ...]` windows. A `seed` turns dropout on."""
        encoded = self.encoder(obs)
        window = Window(*map(_swap, (encoded, returns_to_go, self.actions.apply(raw_actions), t)))
        tokens = self._attend(window, seed, obs_only=not (self.obs_head or self.return_head))
        obs_error = to_go = None
        if self.obs_head:
            error = self.obs_head(_swap(tokens.returns_to_go)) - tf.stop_gradient(encoded)
            obs_error = tf.reduce_mean(tf.square(error), -1)
        if self.return_head:
            to_go = self.return_head(_swap(tokens.actions))[..., 0]
        return Predictions(self._policy(_swap(tokens.obs), obs), obs_error, to_go)

    def next_policy(
        self,
        obs: Sequence[tf.Tensor],
        reward: tf.Tensor,
        is_first: tf.Tensor,
        state: tf.Tensor,
        *,
        target_return: tf.Tensor,
    ) -> tuple[Distribution, list[tf.Tensor]]:
        size, empty = self.task.action_size, self._empty()
        # A client may send anything, even NaN, as the state of an episode's first step.
        fresh = tf.pad(pack_state(empty), [(0, 0), (size, 0)])
        state = tf.where(is_first[:, None], fresh, state)
        previous, old = state[:, None, :size], unpack_state(state[:, size:], empty)
        to_go = tf.where(is_first, target_return, old.returns_to_go[:, -1] - reward)
        t = tf.minimum(old.t[:, -1] + 1, self.transformer.horizon - 1)
        # The newest action is not chosen yet, and nothing that is used attends to its place.
        actions = tf.concat([old.actions[:, :-1], previous, previous], 1)[:, 1:]
        window = Window(
            tf.concat([old.obs, _swap(self.encoder(obs))], 1)[:, 1:],
            tf.concat([old.returns_to_go, to_go[:, None]], 1)[:, 1:],
            actions,
            tf.concat([old.t, t[:, None]], 1)[:, 1:],
        )
        return self._policy(self._attend(window).obs[None, :, -1], obs), [pack_state(window)]

    def scaled(self, returns_to_go: tf.Tensor) -> tf.Tensor:
        """As the model sees them. It is never shown one outside the data's range."""
        low, high = tf.unstack(self.to_go_range.value)
        bounded = tf.minimum(tf.maximum(returns_to_go, low), high)
        return self.return_normalizer(bounded) if self.return_normalizer else bounded

    def _empty(self) -> Window:
        rows = [1, self.length]
        obs, actions = tf.zeros([*rows, self.obs_size]), tf.zeros([*rows, self.task.action_size])
        return Window(obs, tf.zeros(rows), actions, tf.fill(rows, -1))

    def _attend(
        self, window: Window, seed: tf.Tensor | None = None, obs_only: bool = True
    ) -> Tokens:
        to_go = self.scaled(window.returns_to_go)[..., None]
        inputs = Tokens(self.torso(window.obs), to_go, self.actions.features(window.actions))
        return self.transformer(inputs, window.t, seed, obs_only=obs_only)

    def _policy(self, features: tf.Tensor, obs: Sequence[tf.Tensor]) -> Distribution:
        return self.actions.distribution(self.action_head(features), self.actions.legal(obs), Point)


def _swap(x: Any) -> tf.Tensor:
    """Between `[K, B, ...]` and `[B, K, ...]`."""
    return tf.transpose(x, [1, 0, *range(2, x.shape.rank)])

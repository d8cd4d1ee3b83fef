"""What every learner shares: gradient steps, compiling, and the bookkeeping around an update."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.algos.batch import Batch, real_steps, unroll, with_advantages
from tfrl.algos.critic import Critic, make_critic
from tfrl.algos.protocol import Update
from tfrl.algos.replicas import Replicas
from tfrl.base.errors import Error
from tfrl.base.schedules import value_at
from tfrl.models.actor_critic import ActorCritic
from tfrl.models.heads import Head, PolicyHead
from tfrl.models.network import Network
from tfrl.ops.compiling import Compiled, Tensors
from tfrl.ops.losses import explained_variance, masked_mean, moments
from tfrl.ops.optimizer import FlatAdam
from tfrl.ops.weights import flatten, named_variables, prefixed, seeded
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task

_MAX_SKIPPED = 10  # Updates in a row with no finite gradient.


class BaseLearner:
    """The tools that a `Learner` is written with. An algorithm supplies `learn` and `loss`."""

    scheduled: tuple[str, ...] = ("lr",)  # Settings that reach the loss as `batch.settings`.

    def __init__(self, config: Any, network: Any, **adam: float) -> None:
        self.config, self.network = config, network
        self.optimizer = FlatAdam(network, value_at(config.lr, 0), config.grad_clip, **adam)
        self.replicas = None
        if config.num_learners > 1:
            self.replicas = Replicas(config.num_learners, config.xla)
        self.critic = None
        if config.has_critic:
            self.critic = Critic(config, self.make_critic(config, network.task), self.compiled)
        # All that the loss is a function of.
        self.model = ActorCritic(network, self.critic.network) if self.critic else network
        if self.replicas:
            self.replicas.mirror(self.model, self._make_model)
        self.state: dict[str, float] = {"updates": 0, "skipped_gradients": 0}
        self._skipped_in_a_row, self.seconds = 0, 0.0
        self.compiled_learn = self.compiled(self.learn)
        self._state_after = self.compiled(lambda rows: unroll(self.model, rows)[1])

    @classmethod
    def make_actor(cls, config: Any, task: Task) -> Any:
        with seeded(config.seed):
            return Network(
                task,
                config.model,
                cls.make_head(config, task),
                normalize_observations=config.normalize_observations,
                normalize_rewards=config.normalize_rewards and not config.has_critic,
            )

    @staticmethod
    def make_head(config: Any, task: Task) -> Head:
        return PolicyHead(
            task, config.model.head_hidden, config.model.activation, not config.has_critic
        )

    make_critic = staticmethod(make_critic)

    def _make_model(self) -> Any:
        config, task = self.config, self.network.task
        actor = self.make_actor(config, task)
        return ActorCritic(actor, self.make_critic(config, task)) if self.critic else actor

    def update(self, batch: Any, timesteps: int) -> Update:
        settings, batch = self.settings(timesteps), self.with_critic_state(batch)
        return Update(self.report(self.compiled_learn(batch, settings), settings))

    def learn(self, *inputs: Any) -> Any:
        """A whole update as a function of tensors, which is compiled into one call."""
        raise NotImplementedError

    def loss(self, outputs: Any, batch: Batch) -> Tensors:
        """Unreduced `[T, B]` terms. `loss` is minimised, and the mean of each is reported."""
        raise NotImplementedError

    def measure(self, outputs: Any, batch: Batch) -> Tensors:
        """Terms that the algorithm needs, whatever a user's own `loss` gives."""
        return {}

    def step(self, batch: Batch) -> tuple[Tensors, Tensors]:
        """One gradient step. Gives scalar metrics, and the loss's unreduced terms."""
        if self.replicas:
            gradient, metrics, terms = self.replicas.gradient(self.gradient, batch)
        else:
            gradient, metrics, terms = self.gradient(self.model, batch)
        return metrics | self.apply(gradient, batch.settings), terms

    def apply(self, gradient: tf.Tensor, settings: Tensors) -> Tensors:
        if not self.critic:
            return self.optimizer.apply(gradient, settings["lr"])
        # Each is clipped by itself, or a large error of the value would stall the policy.
        own, critics = tf.split(gradient, [self.optimizer.size, -1])
        metrics = self.optimizer.apply(own, settings["lr"])
        other = self.critic.optimizer.apply(critics, settings.get("critic_lr", settings["lr"]))
        return metrics | {"skipped": tf.maximum(metrics["skipped"], other["skipped"])}

    def gradient(self, network: Any, batch: Batch) -> tuple[tf.Tensor, Tensors, Tensors]:
        weights = FlatAdam.trained(network)
        with tf.GradientTape() as tape:
            outputs = self.forward(network, batch)
            terms = self.loss(outputs, batch) | self.measure(outputs, batch)
            for name, term in terms.items():
                if term.shape.rank and term.shape != batch.mask.shape:  # It would broadcast.
                    raise Error(f"The loss's {name!r} is {term.shape}, not {batch.mask.shape}.")
            metrics = {name: masked_mean(term, batch.mask) for name, term in terms.items()}
            if extra := network.losses:  # Keras's `add_loss` and regularisers.
                metrics["model_loss"] = tf.add_n([tf.reduce_sum(term) for term in extra])
                metrics["loss"] += metrics["model_loss"]
        return flatten(tape.gradient(metrics["loss"], weights, None, "zero")), metrics, terms

    def forward(self, network: Any, batch: Batch) -> Any:
        return unroll(network, batch.rows)[0]

    @contextlib.contextmanager
    def normalizing(self, fragment: Fragment, settings: Tensors) -> Iterator[Tensors]:
        """Merges a fragment into the normalisers, and gives `settings` with the `reward_scale`.

        The inputs' statistics move only after the block, since the actor used the old ones. If
        they have seen nothing yet, they are set before it.
        """
        network, obs = self.model, [x[:-1] for x in fragment.obs]
        # At a learning rate of 0 nothing could adapt to new statistics, so they stand still too.
        weights = real_steps(fragment) * tf.cast(settings["lr"] > 0, tf.float32)
        is_seeded = tf.cast(network.is_seeded(), tf.float32)
        if network.return_scale:
            network.return_scale.observe(
                fragment.learned_reward[1:], fragment.terminated[1:], weights
            )
        network.observe_inputs(obs, fragment.reward[:-1], weights * (1 - is_seeded))
        yield self.with_scale(settings)
        network.observe_inputs(obs, fragment.reward[:-1], weights * is_seeded)

    def with_critic_state(self, fragment: Fragment) -> Fragment:
        return self.critic.with_state(fragment) if self.critic else fragment

    def as_sampled(self, logged: Fragment, state: np.ndarray) -> tuple[Fragment, np.ndarray]:
        raw = self.network.actions.to_raw(logged.action)
        fragment = logged._replace(action=np.asarray(raw), state=state)
        return fragment, self._state_after(fragment.map_rows(lambda x: x[:-1])).numpy()

    def values(self, fragment: Fragment) -> tf.Tensor:
        """`[T + 1, B]`, in units of the `reward_scale`."""
        if self.critic:
            fragment = fragment._replace(state=self.model.critic_state(fragment.state))
        return unroll(self.critic.network if self.critic else self.network, fragment)[0].value

    def rescale(self, mean: tf.Tensor, std: tf.Tensor, settings: Tensors) -> tf.Tensor:
        """Fits a critic's unit to its targets' moments, and gives the factor to apply to them."""
        before = settings["reward_scale"]
        if self.critic and self.config.normalize_rewards:
            self.critic.network.head.follow(mean, std, settings["lr"] > 0)
            settings |= self.with_scale({})
        return before / settings["reward_scale"]

    def with_advantages(
        self, fragment: Fragment, settings: Tensors, lam: float
    ) -> tuple[Batch, Tensors]:
        """The T steps with GAE's advantages and value targets, and metrics of those targets."""
        config, values = self.config, self.values(fragment)
        batch = with_advantages(
            fragment, values, settings, gamma=config.gamma, lam=lam, join=config.join_fragments
        )
        targets = batch.targets["value"]
        metrics = {"explained_variance": explained_variance(values[:-1], targets, batch.mask)}
        spread = moments(targets - values[:-1], batch.mask, 0.0)[1]
        metrics["advantage_std"] = spread * settings["reward_scale"]
        batch.targets["value"] *= self.rescale(*moments(targets, batch.mask, 0.0), settings)
        return batch, metrics

    def with_scale(self, settings: Tensors) -> Tensors:
        return settings | {"reward_scale": self.model.reward_scale(self.config.gamma)}

    def settings(self, timesteps: int) -> dict[str, np.float32]:
        values = {name: value_at(getattr(self.config, name), timesteps) for name in self.scheduled}
        return {name: np.float32(value) for name, value in values.items()}

    def random(self) -> np.random.Generator:
        """Depends on the seed and the update's number alone, so a resumed run repeats it."""
        return np.random.default_rng([self.config.seed or 0, 2, int(self.state["updates"])])

    def compiled(self, fn: Callable[..., Any]) -> Callable[..., Any]:
        """`fn` as the settings ask it to run, with its time counted in `seconds`."""
        # Replicas compile their own shares, and a plain graph joins them.
        run = Compiled(fn, compile=self.config.compile, xla=self.config.xla and not self.replicas)

        def timed(*args: Any) -> Any:
            began = time.perf_counter()
            result = run(*args)
            self.seconds += time.perf_counter() - began
            return result

        return timed

    def report(
        self, metrics: Tensors, settings: Mapping[str, Any], steps: int = 1
    ) -> dict[str, float]:
        """Counts an update of `steps` gradient steps, and turns its metrics into plain numbers."""
        numbers = {name: float(value.numpy()) for name, value in metrics.items()}
        skipped = round(numbers.pop("skipped") * steps)
        self.state["updates"] += 1
        self.state["skipped_gradients"] += skipped
        self._skipped_in_a_row = self._skipped_in_a_row + 1 if skipped == steps else 0
        if self._skipped_in_a_row >= _MAX_SKIPPED:
            raise Error(
                f"No gradient has been finite for {_MAX_SKIPPED} updates, so all were skipped. "
                "Lower `lr`, leave `normalize_rewards` and `normalize_observations` on, or run "
                "with `compile=False` to look into a custom model or loss."
            )
        numbers |= {name: float(f"{value:.7g}") for name, value in settings.items()}
        return numbers | {"skipped_gradients": self.state["skipped_gradients"]}

    @property
    def state_size(self) -> int:
        return self.model.state_size

    @property
    def weights(self) -> dict[str, Any]:
        critic = named_variables(self.critic.network) if self.critic else {}
        return named_variables(self.network) | prefixed("critic", critic)

    @property
    def variables(self) -> dict[str, Any]:
        critic = self.critic.optimizer.variables if self.critic else {}
        return prefixed("optimizer", self.optimizer.variables) | prefixed(
            "critic_optimizer", critic
        )

    def arrays(self) -> dict[str, np.ndarray]:
        return {"critic_states": self.critic.states} if self.critic else {}

"""What every learner shares: its networks, gradient steps, and the bookkeeping of an update."""

import contextlib
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import tensorflow as tf

from tfrl.base.errors import Error
from tfrl.base.schedules import value_at
from tfrl.configs.common import Config
from tfrl.learning import transfer
from tfrl.learning.batch import Batch, Scalars, real_steps, unroll
from tfrl.learning.memories import Memories
from tfrl.learning.replicas import Replicas
from tfrl.models.ensemble import ACTOR, CRITIC, Ensemble
from tfrl.models.heads import Head, PolicyHead, ValueHead
from tfrl.models.network import Network
from tfrl.ops.compiling import Compiled, Tensors
from tfrl.ops.losses import masked_mean, masked_means
from tfrl.ops.optimizer import BETAS, FlatAdam
from tfrl.ops.weights import flatten, named_variables, prefixed, seeded, set_weights
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import Task

C = TypeVar("C", bound=Config)
_MAX_SKIPPED = 10  # Updates in a row with no finite gradient.
_AS_IT_IS = {"reward_scale": 1.0, "level": 0.0, "mean_reward": 0.0, "termination_rate": 0.0}


class Update(NamedTuple):
    metrics: dict[str, float]
    feedback: Any = None  # For whoever supplied the batch: priorities, a gradient, or a state.


class Part(NamedTuple):
    """One of a learner's networks. Its rate is the setting `<name>_lr`, or else `lr`."""

    make: Callable[[Any, Task], Any]  # From the config and the task.
    is_frozen: bool = False  # Then it has no optimizer, and its normalisers stand still.
    target: str | None = None  # The name that a slow copy of it is stored under.
    betas: tuple[float, float] = BETAS  # Adam's.


class BaseLearner(Generic[C]):
    """An algorithm supplies `learn` and `loss`, and `parts` if it has further networks."""

    def __init__(self, config: C, network: Any) -> None:
        self.config, self.network = config, network
        parts, task = self.parts(), network.task
        frozen = [name for name, part in parts.items() if part.is_frozen]

        def made(*names: str) -> dict[str, Any]:
            return {name: parts[name].make(config, task) for name in names}

        # All that the loss is a function of.
        self.model = Ensemble({ACTOR: network} | made(*(x for x in parts if x != ACTOR)), frozen)
        self.targets = made(*(name for name, part in parts.items() if part.target))
        self._pairs: list[tuple[Any, Any]] = []  # Each slow weight, and the one that it follows.
        for name, target in self.targets.items():
            fast = named_variables(self.model.networks[name])
            self._pairs += [(slow, fast[key]) for key, slow in named_variables(target).items()]
        self.optimizers = {
            name: FlatAdam(each, config.grad_clip, parts[name].betas)
            for name, each in self.model.trained.items()
        }
        self.replicas = None
        if config.num_learners > 1:
            self.replicas = Replicas(config.num_learners, config.xla)
            self.replicas.mirror(self.model, lambda: Ensemble(made(*self.model.networks), frozen))
        envs = online.num_samplers * online.envs_per_sampler if (online := config.online) else 0
        self._memories = Memories(self.model, envs, self.compiled)
        self.state: dict[str, float] = {"updates": 0, "skipped_gradients": 0}  # For a checkpoint.
        self._skipped_in_a_row, self.seconds = 0, 0.0
        self.compiled_learn = self.compiled(self.learn)
        self._state_after = self.compiled(lambda rows: unroll(self.model, rows)[1])

    def parts(self) -> dict[str, Part]:
        """Its networks. A loss finds the `critic`'s value in `outputs.value`, and the outputs of
        any further one in `outputs.others`."""
        critic = {CRITIC: Part(self.make_critic)} if self.config.has_critic else {}
        return {ACTOR: Part(self.make_actor)} | critic

    @classmethod
    def make_actor(cls, config: C, task: Task) -> Any:
        """A new actor, whose weights depend on `config.seed` alone."""
        with seeded(config.seed):
            return Network(
                task,
                config.model,
                cls.make_head(config, task),
                normalize_observations=config.normalize_observations,
                normalize_rewards=config.normalize_rewards and not config.has_critic,
            )

    @staticmethod
    def make_head(config: C, task: Task) -> Head:
        model, has_value = config.model, not config.has_critic
        forecasts = config.predicts_reward or (config.has_near_value and has_value)
        return PolicyHead(task, model.head_hidden, model.activation, has_value, forecasts)

    @staticmethod
    def make_critic(config: C, task: Task) -> Network:
        """The actor's model again, with its own dense layers, and reading the critic's keys too."""
        model = config.critic_model
        with seeded((config.seed or 0) + 2**63):
            return Network(
                task.full,
                model,
                ValueHead(model.head_hidden, model.activation, config.has_near_value),
                normalize_observations=config.normalize_observations,
                normalize_rewards=config.normalize_rewards,
            )

    @classmethod
    def make_job(cls, config: C, network: Network) -> tuple[Callable[..., Any], Mapping]:
        """What a worker works out from each fragment, and the weights that it needs for that."""
        raise NotImplementedError

    def update(self, batch: Any, timesteps: int) -> Update:
        """Learns from a batch."""
        settings, batch = self.settings(timesteps), self.with_critic_state(batch)
        return Update(self.report(self.compiled_learn(batch, settings), settings))

    def evaluate(self, batch: Any, timesteps: int) -> Update:
        """Measures a batch without learning from it."""
        raise NotImplementedError

    def observe(self, data: Any, timesteps: int) -> None:
        """Takes the normalisers' statistics from data that no update will see as it is."""
        raise NotImplementedError

    def learn(self, *inputs: Any) -> Any:
        """A whole update as a function of tensors, which is compiled into one call."""
        raise NotImplementedError

    def loss(self, outputs: Any, batch: Batch) -> Tensors:
        """Unreduced `[T, B]` terms. `loss` is minimised, and the mean of each is reported."""
        raise NotImplementedError

    def measure(self, outputs: Any, batch: Batch) -> Tensors:
        """Terms that the algorithm needs, whatever a user's own `loss` gives."""
        return {}

    def auxiliary(self, outputs: Any, batch: Batch) -> Tensors:
        """Terms that are added to the loss, a user's own too."""
        return {}

    def step(self, batch: Batch) -> tuple[Tensors, Tensors]:
        """One gradient step. Gives scalar metrics, and the loss's unreduced terms."""
        if self.replicas:
            gradient, metrics, terms = self.replicas.gradient(self.gradient, batch)
        else:
            gradient, metrics, terms = self.gradient(self.model, batch)
        return metrics | self.apply(gradient, batch.settings), terms

    def apply(self, gradient: tf.Tensor, settings: Scalars) -> Tensors:
        """Each network is clipped by itself, or a large error of a value would stall the policy."""
        shares = tf.split(gradient, [optimizer.size for optimizer in self.optimizers.values()])
        each = [
            optimizer.apply(
                share, settings.get(f"{name}_lr", settings["lr"]), settings.get("noise_lr")
            )
            for (name, optimizer), share in zip(self.optimizers.items(), shares, strict=True)
        ]
        return each[0] | {"skipped": tf.reduce_max([metrics["skipped"] for metrics in each])}

    def gradient(self, model: Ensemble, batch: Batch) -> tuple[tf.Tensor, Tensors, Tensors]:
        networks = model.trained.values()
        weights = [weight for network in networks for weight in FlatAdam.trained(network)]
        with tf.GradientTape() as tape:
            outputs = self.forward(model, batch)
            terms = self.loss(outputs, batch) | self.measure(outputs, batch)
            terms |= (added := self.auxiliary(outputs, batch))
            for name, term in terms.items():
                if term.shape.rank and term.shape != batch.mask.shape:  # It would broadcast.
                    raise Error(f"The loss's {name!r} is {term.shape}, not {batch.mask.shape}.")
            loss = masked_mean(sum((terms[name] for name in added), terms["loss"]), batch.mask)
            with tape.stop_recording():
                metrics = masked_means(terms, batch.mask) | {"loss": loss}
            if extra := [x for each in networks for x in each.losses]:  # `add_loss`, regularisers.
                metrics["model_loss"] = tf.add_n([tf.reduce_sum(term) for term in extra])
                metrics["loss"] += metrics["model_loss"]
        return flatten(tape.gradient(metrics["loss"], weights, None, "zero")), metrics, terms

    def forward(self, model: Ensemble, batch: Batch) -> Any:
        return unroll(model, batch.rows)[0]

    def average_targets(self, tau: float) -> None:
        """Moves their trained weights a share `tau` of the way to the online ones."""
        for slow, fast in self._pairs:
            if fast.trainable:
                slow.assign(slow + tau * (fast - slow))

    def copy_to_targets(self, only_statistics: bool = False) -> None:
        for slow, fast in self._pairs:
            if not (only_statistics and fast.trainable):
                slow.assign(fast)

    @contextlib.contextmanager
    def normalizing(self, fragment: Fragment, settings: Scalars) -> Iterator[Scalars]:
        """Merges a fragment into the normalisers, and gives `settings` with the `reward_scale`.

        The inputs' statistics move only after the block, since the actor used the old ones. If
        they have seen nothing yet, they are set before it.
        """
        model, obs = self.model, [x[:-1] for x in fragment.obs]
        # At a learning rate of 0 nothing could adapt to new statistics, so they stand still too.
        weights = real_steps(fragment) * tf.cast(settings["lr"] > 0, tf.float32)
        is_seeded = tf.cast(model.is_seeded(), tf.float32)
        if (scale := model.valuer.return_scale) and self.config.is_policy_gradient:
            scale.follow(fragment, weights)
        elif scale:
            scale.keep(fragment, weights)
        model.observe_inputs(obs, fragment.reward[:-1], weights * (1 - is_seeded))
        yield self.with_scale(settings)
        model.observe_inputs(obs, fragment.reward[:-1], weights * is_seeded)

    def with_critic_state(self, fragment: Fragment) -> Fragment:
        """A worker's fragment, with the state of each memory that only the learner has."""
        return self._memories.joined(fragment)

    def as_sampled(self, logged: Fragment, state: np.ndarray) -> tuple[Fragment, np.ndarray]:
        """Logged steps as such a fragment, from `state`; and the state that follows them."""
        raw = self.network.actions.to_raw(logged.action)
        fragment = logged._replace(action=np.asarray(raw), state=state)
        return fragment, self._state_after(fragment.map_rows(lambda x: x[:-1])).numpy()

    def with_scale(self, settings: Scalars) -> Scalars:
        return {**settings, **self.unit(self.config.gamma)}

    def unit(self, gamma: Any, is_main: bool = True) -> Scalars:
        """A value with this discount is its `level`, plus an output times its `reward_scale`."""
        valuer, scale = self.model.valuer, self.model.valuer.return_scale
        if not scale:
            return {"gamma": gamma, **_AS_IT_IS}
        if is_main and self.config.has_near_value:
            # Or a reward could be put off past the time limit. One at the limit keeps 78%.
            gamma *= 1 - scale.cuts.value / 4
        has_own = is_main and isinstance(valuer.head, ValueHead)
        own = {"reward_scale": valuer.reward_scale(gamma)} if has_own else {}
        return {"gamma": gamma, **scale.centred(gamma), **own}

    def settings(self, timesteps: int) -> Scalars:
        """The values that follow a schedule, `lr` among them."""
        return {k: np.float32(value_at(x, timesteps)) for k, x in self.config.schedules().items()}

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

    def report(self, metrics: Tensors, settings: Scalars, steps: int = 1) -> dict[str, float]:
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
        """The variables of all of its networks, by name."""
        return self.model.variables

    @property
    def variables(self) -> dict[str, Any]:
        """What a checkpoint keeps besides: optimizers and target networks."""
        named: dict[str, Any] = {}
        for name, optimizer in self.optimizers.items():
            named |= prefixed(f"{name}_optimizer".removeprefix(f"{ACTOR}_"), optimizer.variables)
        for name, target in self.targets.items():
            named |= prefixed(str(self.parts()[name].target), named_variables(target))
        return named

    def arrays(self) -> dict[str, np.ndarray]:
        """What it keeps of the episodes in flight, for an exact resume. These are not copies."""
        return {"critic_states": self._memories.states} if self._memories.states.size else {}

    def fitted(self, weights: Mapping[str, Any]) -> dict[str, Any]:
        """Another run's weights, as far as they carry over, and otherwise its own."""
        return transfer.fitted(weights, self.weights)

    def restore(
        self, weights: Mapping[str, Any], variables: Mapping[str, Any], state: Mapping[str, float]
    ) -> None:
        """Goes on from a checkpoint. If a forecast comes or goes, the optimizer starts anew."""
        if transfer.forecasts(weights) == transfer.forecasts(self.weights):
            set_weights(self.weights, weights)
            set_weights(self.variables, variables)
        else:
            set_weights(self.weights, self.fitted(weights))
        self.state |= {key: state[key] for key in state.keys() & self.state}

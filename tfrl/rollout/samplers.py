"""A sampler fills fragments: with a call to the policy at each step, or all inside the graph."""

import contextlib
import functools
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tfrl.base.errors import DataError
from tfrl.configs.common import OnlineConfig
from tfrl.envs.batch import EnvBatch
from tfrl.envs.graph import GraphEnv
from tfrl.envs.time_steps import TimeSteps
from tfrl.models.actor import Actor
from tfrl.ops.compiling import Compiled
from tfrl.rollout.noise import HeldNoise
from tfrl.rollout.spec import Sample
from tfrl.specs.fragment import Fragment
from tfrl.specs.task import COST

Filled = list[tuple[str, Fragment]]  # Each with its policy's name, in order of time.


class Sampler:
    match = 0  # Of self-play.

    def __init__(self, config: OnlineConfig, rows: Any, random: np.random.Generator) -> None:
        self.config, self.rows, self.random = config, rows, random
        self.noise = HeldNoise(rows.size, config.holds_noise)
        self.steps = 0  # Rows so far, for error messages.

    def run(self, active: Sequence[int], sample: Sample) -> Filled:
        """Moves the `active` environments on by T rows, and counts them in `sample`."""
        raise NotImplementedError

    def carried(self) -> dict[str, np.ndarray]:
        """Copies of what one round hands to the next."""
        raise NotImplementedError

    def carry_on(self, carried: Mapping[str, np.ndarray]) -> None:
        raise NotImplementedError

    def foreach(self, fn: Callable[[Any], Any]) -> list[Any]:
        return self.rows.foreach(fn)

    @contextlib.contextmanager
    def lending(self) -> Iterator[None]:
        """Its block may play in the first environment, whose episode is cut short, uncounted."""
        try:
            yield
        finally:
            self.rows.restart_first(int(self.random.integers(2**30)))

    def compiled(self, fn: Callable[..., Any]) -> Compiled:
        return Compiled(fn, compile=self.config.compile, xla=self.config.xla)


class _InStep(Sampler):
    """One agent in each environment, so that a round fills a whole column of each."""

    carry: Any  # Tensors, each `[B, ...]`.

    def carried(self) -> dict[str, np.ndarray]:
        return {str(i): np.array(x) for i, x in enumerate(tf.nest.flatten(self.carry))}

    def carry_on(self, carried: Mapping[str, np.ndarray]) -> None:
        leaves = [tf.constant(carried[str(i)]) for i in range(len(carried))]
        self.carry = tf.nest.pack_sequence_as(self.carry, leaves)

    def _counted(self, fragment: Fragment, sample: Sample) -> Filled:
        sample.episodes += self.rows.take_episodes()
        sample.steps += fragment.count_steps()
        sample.reward += float(fragment.reward[1:].sum(dtype=np.float64))
        return [("", fragment)]

    def _merged(self, active: Sequence[int], new: Any, old: Any) -> Any:
        """`new` for the active environments, and `old` for the rest."""
        if len(active) == self.rows.size:
            return new

        def merge(new: tf.Tensor, old: Any) -> tf.Tensor:
            merged = np.array(old)
            merged[active] = new.numpy()[active]
            return tf.constant(merged)

        return tf.nest.map_structure(merge, new, old)


class PythonSampler(_InStep):
    rows: EnvBatch

    def __init__(
        self, config: OnlineConfig, network: Actor, rows: EnvBatch, random: np.random.Generator
    ) -> None:
        super().__init__(config, rows, random)
        self.network, self._act = network, self.compiled(functools.partial(act_on, network))
        self.carry = tf.constant(network.initial_state(rows.size))

    def run(self, active: Sequence[int], sample: Sample) -> Filled:
        rows, length, state = self.rows, self.config.rollout_fragment_length, self.carry
        fragment = Fragment.zeros(rows.task, length + 1, rows.size, 0)._replace(state=state.numpy())
        # One array for the small inputs, since each argument of a call has its price.
        signals = self.random.random((length, rows.size, 2 + self.network.noise_size), np.float32)
        self.noise.hold(signals[..., 2:], self.random)
        for t in range(length):
            self._record(fragment, t)
            signals[t, :, 0], signals[t, :, 1] = rows.reward, rows.is_first
            state, chosen, *actions = self._act(state, signals[t], *(x[t] for x in fragment.obs))
            chosen = require_finite(chosen.numpy())
            fragment.log_prob[t], fragment.action[t] = chosen[:, 0], chosen[:, 1:]
            self.steps += 1
            began = time.perf_counter()
            rows.step([leaf.numpy() for leaf in actions], active)
            sample.env_seconds += time.perf_counter() - began
        self._record(fragment, length)
        fragment.mask[:] = ~fragment.is_last
        self.carry = self._merged(active, state, self.carry)
        fragment = fragment if len(active) == rows.size else fragment.columns(active)
        return self._counted(fragment, sample)

    def _record(self, fragment: Fragment, t: int) -> None:
        rows = self.rows
        for column, leaf in zip(fragment.obs, rows.obs, strict=True):
            column[t] = leaf
        fragment.reward[t], fragment.terminated[t] = rows.reward, rows.terminated
        fragment.is_first[t], fragment.is_last[t] = rows.is_first, rows.is_last
        for i, key in enumerate(rows.task.limits):
            fragment.extras[COST + key][t] = rows.costs[:, i]


def act_on(
    network: Actor, state: tf.Tensor, signals: tf.Tensor, *obs: tf.Tensor
) -> list[tf.Tensor]:
    """`signals` is the reward, `is_first` and the noise. Gives the next state, the log-probability
    beside the raw action, and the action's fields."""
    reward, is_first, noise = signals[:, 0], signals[:, 1] > 0, signals[:, 2:]
    step = network.step(network.task.actor_fields(obs), reward, is_first, state, noise)
    chosen = tf.concat([step.log_prob[:, None], step.raw_action], 1)
    return [step.state, chosen, *network.actions.to_tensors(step.action)]


class GraphSampler(_InStep):
    """One instance of the environment stands for all of them."""

    def __init__(
        self, config: OnlineConfig, network: Actor, env: GraphEnv, random: np.random.Generator
    ) -> None:
        size = config.envs_per_sampler
        super().__init__(config, TimeSteps(network.task.full, size), random)
        self.network, self._env, self._unroll = network, env, self.compiled(self._loop)
        world = env.initial(tf.constant(random.random((size, env.noise_size), np.float32)))
        network.task.full.obs.flatten(env.observe(world), (size,))  # Names a wrong key or shape.
        no = np.zeros(size, bool)
        reached = (np.zeros(size, np.float32), ~no, no, no)  # reward, is_first, is_last, terminated
        self.carry = (world, np.zeros(size, np.int32), reached, network.initial_state(size))

    def run(self, active: Sequence[int], sample: Sample) -> Filled:
        rows, length = self.rows, self.config.rollout_fragment_length
        shape = (length, rows.size, self.network.noise_size + self._env.noise_size)
        noise = self.random.random(shape, np.float32)
        self.noise.hold(noise[..., : self.network.noise_size], self.random)
        carry, tensors = self._unroll(self.carry, noise)
        self.carry = self._merged(active, carry, self.carry)
        which: Any = slice(None) if len(active) == rows.size else active
        fragment = tf.nest.map_structure(np.asarray, tensors).columns(which)
        for t in range(1, length + 1):
            self.steps += 1
            for column, leaf in zip(rows.obs, fragment.obs, strict=True):
                column[which] = leaf[t]
            rows.record(which, fragment.reward[t], fragment.terminated[t], fragment.is_last[t], {})
        require_finite(fragment.log_prob)
        return self._counted(fragment, sample)

    def foreach(self, fn: Callable[[Any], Any]) -> list[Any]:
        self._unroll = self.compiled(self._loop)  # A trace holds its attributes as constants.
        return [fn(self._env)]

    def lending(self) -> Any:
        return contextlib.nullcontext()  # The episodes are the sampler's own.

    def _loop(self, carry: Any, noise: tf.Tensor) -> tuple[Any, Fragment]:
        length, start = noise.shape[0], carry[3]

        def row(carry: Any) -> list[tf.Tensor]:
            return [*self._observe(carry[0]), *carry[2]]

        def body(t: tf.Tensor, carry: Any, arrays: list[tf.TensorArray]) -> tuple[Any, ...]:
            now = row(carry)
            carry, *chosen = self._advance(carry, now[:-4], noise[t])
            return t + 1, carry, [a.write(t, x) for a, x in zip(arrays, now + chosen, strict=True)]

        dtypes = [x.dtype for x in row(carry)] + [tf.float32] * 2
        arrays = [tf.TensorArray(dtype, length) for dtype in dtypes]
        _, carry, arrays = tf.while_loop(
            lambda t, *_: t < length, body, (0, carry, arrays), maximum_iterations=length
        )
        stacked = [array.stack() for array in arrays]
        last = row(carry) + [tf.zeros_like(x[0]) for x in stacked[-2:]]
        columns = [tf.concat([x, end[None]], 0) for x, end in zip(stacked, last, strict=True)]
        *obs, reward, is_first, is_last, terminated, action, log_prob = columns
        return carry, Fragment(
            obs=tuple(obs),
            reward=reward,
            is_first=is_first,
            is_last=is_last,
            terminated=terminated,
            action=action,
            log_prob=log_prob,
            mask=~is_last,
            extras={},
            state=start,
            env_id=tf.range(self.rows.size),
        )

    def _advance(self, carry: Any, obs: list[tf.Tensor], noise: tf.Tensor) -> tuple[Any, ...]:
        env, network = self._env, self.network
        world, elapsed, (reward, is_first, resets, _), state = carry
        own, worlds = noise[:, : network.noise_size], noise[:, network.noise_size :]
        step = network.step(network.task.actor_fields(obs), reward, is_first, state, own)
        leaves = network.actions.to_tensors(step.action)
        world, reward, terminated = env.transition(world, network.task.action.nest(leaves), worlds)

        def choose(fresh: tf.Tensor, stepped: tf.Tensor) -> tf.Tensor:
            return tf.where(resets[(..., *[None] * (fresh.shape.rank - 1))], fresh, stepped)

        world = tf.nest.map_structure(choose, env.initial(worlds), world)
        elapsed = tf.where(resets, 0, elapsed + 1)
        reward = tf.where(resets, 0.0, tf.reshape(tf.cast(reward, tf.float32), resets.shape))
        terminated = tf.reshape(terminated, resets.shape) & ~resets
        is_last = terminated | (elapsed >= (env.max_episode_steps or 2**31 - 1))
        carry = world, elapsed, (reward, resets, is_last, terminated), step.state
        return carry, step.raw_action, step.log_prob

    def _observe(self, world: Any) -> list[tf.Tensor]:
        layout, obs = self.network.task.full.obs, self._env.observe(world)
        return [tf.cast(layout.pick(obs, field.path), field.dtype) for field in layout.fields]


def require_finite(outputs: np.ndarray) -> np.ndarray:
    if not np.isfinite(outputs).all():
        raise DataError("The policy's output is not finite. Check its weights, or lower `lr`.")
    return outputs

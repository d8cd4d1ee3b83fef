"""The built-in tasks in TensorFlow. Tests hold them to their Gymnasium forms, step for step."""

import math
from typing import Any

import tensorflow as tf

from tfrl.envs import tasks
from tfrl.envs.graph import GraphEnv


class _Twin(GraphEnv):
    def __init__(self, twin: Any) -> None:
        self.observation_space, self.action_space = twin.observation_space, twin.action_space
        self.twin = twin.unwrapped  # Holds the constants.


class StatelessCartPole(_Twin):
    """The state is `[B, 4]`: position, velocity, angle and spin (Barto et al. 1983)."""

    noise_size = 4

    def __init__(self) -> None:
        super().__init__(tasks.stateless_cart_pole())

    def initial(self, noise: tf.Tensor) -> tf.Tensor:
        return 0.1 * noise - 0.05

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        return state[:, ::2]

    def transition(self, state: tf.Tensor, action: tf.Tensor, noise: tf.Tensor) -> Any:
        twin, (_, velocity, angle, spin) = self.twin, tf.unstack(state, axis=1)
        sin, cos, share = tf.sin(angle), tf.cos(angle), twin.polemass_length / twin.total_mass
        push = tf.where(action == 1, twin.force_mag, -twin.force_mag) / twin.total_mass
        push += share * spin * spin * sin
        inertia = twin.length * 4 / 3 - share * cos * cos
        turning = (twin.gravity * sin - cos * push) / inertia
        state += twin.tau * tf.stack([velocity, push - share * turning * cos, spin, turning], 1)
        out = tf.abs(self.observe(state)) > [twin.x_threshold, twin.theta_threshold_radians]
        return state, tf.ones_like(angle), tf.reduce_any(out, 1)


class StatelessPendulum(_Twin):
    """The state is `[B, 2]`: the angle from upright, and its speed."""

    noise_size = 2

    def __init__(self, g: float = 10.0) -> None:
        super().__init__(tasks.stateless_pendulum(g=g))

    def initial(self, noise: tf.Tensor) -> tf.Tensor:
        return (2 * noise - 1) * [math.pi, 1.0]

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        return tf.stack([tf.cos(state[:, 0]), tf.sin(state[:, 0])], 1)

    def transition(self, state: tf.Tensor, action: tf.Tensor, noise: tf.Tensor) -> Any:
        twin, (angle, speed), torque = self.twin, tf.unstack(state, axis=1), action[:, 0]
        tilt = (angle + math.pi) % (2 * math.pi) - math.pi
        cost = tilt * tilt + 0.1 * speed * speed + 0.001 * torque * torque
        speed += 3 * twin.dt / twin.l * (twin.g / 2 * tf.sin(angle) + torque / (twin.m * twin.l))
        speed = tf.clip_by_value(speed, -twin.max_speed, twin.max_speed)
        return tf.stack([angle + twin.dt * speed, speed], 1), -cost, tf.zeros_like(cost, tf.bool)


class Recall(_Twin):
    """The state is `[B, 2]`: the cue and the step."""

    def __init__(self, delay: int = 4, num_cues: int = 4) -> None:
        super().__init__(tasks.Recall(delay, num_cues))

    def initial(self, noise: tf.Tensor) -> tf.Tensor:
        return tf.pad(tf.cast(noise * self.twin.num_cues, tf.int64), [(0, 0), (0, 1)])

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        cue, step = tf.unstack(state, axis=1)
        asking = tf.where(step == self.twin.delay, tf.constant(self.twin.num_cues, tf.int64), -1)
        return tf.one_hot(tf.where(step == 0, cue, asking), self.twin.num_cues + 1)

    def transition(self, state: tf.Tensor, action: tf.Tensor, noise: tf.Tensor) -> Any:
        answered = state[:, 1] == self.twin.delay
        reward = tf.cast(answered & (action == state[:, 0]), tf.float32)
        return state + tf.constant([0, 1], tf.int64), reward, answered


class TMaze(_Twin):
    """The state is `[B, 4]`: the cue, the step, the place in the corridor, and the arm."""

    def __init__(self, length: int = 10) -> None:
        super().__init__(tasks.TMaze(length))

    def initial(self, noise: tf.Tensor) -> tf.Tensor:
        return tf.pad(tf.where(noise < 0.5, -1, 1), [(0, 0), (0, 3)])

    def observe(self, state: tf.Tensor) -> tf.Tensor:
        cue, step, x, arm = tf.unstack(tf.cast(state, tf.float32), axis=1)
        junction = tf.cast(x == self.twin.length, tf.float32)
        return tf.stack([junction, tf.where(step == 0, cue, arm)], 1)

    def transition(self, state: tf.Tensor, action: tf.Tensor, noise: tf.Tensor) -> Any:
        length, (cue, step, x, _) = int(self.twin.length), tf.unstack(state, axis=1)
        along, across = tf.unstack(tf.gather(tf.constant(self.twin.MOVES), action), axis=1)
        arm = tf.where(x == length, across, 0)
        x, step = tf.clip_by_value(x + along, 0, length), step + 1
        last, cost = step > length, tf.where(x < step, -1 / length, 0.0)
        reward = tf.where(last, tf.cast(arm == cue, tf.float32), cost)
        return tf.stack([cue, step, x, arm], 1), reward, last

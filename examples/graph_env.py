"""An environment of your own in TensorFlow, rolled out inside the compiled graph.

tfrl train --env=examples.graph_env:Homing --model=gru --stop_return=-1.5
"""

import tensorflow as tf
from gymnasium import spaces

import tfrl


class Homing(tfrl.GraphEnv):
    """Steer a point to a goal that is shown on the first step only."""

    observation_space = spaces.Box(-2, 2, (4,))
    action_space = spaces.Box(-0.5, 0.5, (2,))
    noise_size = 2
    max_episode_steps = 8

    def initial(self, noise):
        goal = 2 * noise - 1
        return {"position": tf.zeros_like(goal), "goal": goal, "shown": goal}

    def observe(self, state):
        return tf.concat([state["position"], state["shown"]], 1)

    def transition(self, state, action, noise):
        position = tf.clip_by_value(state["position"] + action, -2, 2)
        distance = tf.norm(position - state["goal"], axis=1)
        state = {"position": position, "goal": state["goal"], "shown": tf.zeros_like(position)}
        return state, -distance, tf.zeros_like(distance, tf.bool)

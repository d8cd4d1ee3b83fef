"""A battery that follows a moving set-point, within a limit on its wear.

tfrl train --algo=sac --env=examples.battery:Battery --set='constraints={wear: 8}' \
    --stop_steps=4e4 --run_dir=runs/battery
tfrl evaluate --policy=runs/battery --baseline=examples.battery:follow_in_part --episodes=1000
"""

import gymnasium
import numpy as np


class Battery(gymnasium.Env):
    """For 48 half hours, the grid asks for a power of -1 to 1, and fines the gap at a price that
    varies. All power in either direction wears the battery. Following in full would wear it by 13.
    """

    observation_space = gymnasium.spaces.Box(-1, 4, (4,))  # Set-point, price, charge and time.
    action_space = gymnasium.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.t, self.charge, self.weather = 0, 0.5, self.np_random.normal(size=2)
        return self.observe(), {}

    def step(self, action):
        room = 10 * (self.charge - 1), 10 * self.charge
        power = float(np.clip(action[0], *room))
        fine = self.price * abs(power - self.set_point)
        self.t, self.charge = self.t + 1, self.charge - power / 10
        self.weather = 0.8 * self.weather + 0.6 * self.np_random.normal(size=2)
        return self.observe(), -fine, self.t == 48, False, {"wear": abs(power)}

    def observe(self):
        self.set_point = float(np.tanh(0.5 * self.weather[0]))
        self.price = float(min(np.exp(0.7 * self.weather[1]), 4))
        return np.float32([self.set_point, self.price, self.charge, self.t / 48])


def follow_in_part(obs):
    """The obvious rule: the largest share of the set-point that keeps the limit."""
    return 0.5 * obs[0]

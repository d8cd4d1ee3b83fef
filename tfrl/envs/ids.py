"""The Gymnasium ids of the built-in tasks."""

import gymnasium

_TASKS = {
    "StatelessCartPole-v0": ("stateless_cart_pole", 500),
    "StatelessPendulum-v0": ("stateless_pendulum", 200),
    "Recall-v0": ("Recall", None),
}


def register_tasks() -> None:
    for name, (maker, limit) in _TASKS.items():
        if f"tfrl/{name}" not in gymnasium.registry:
            gymnasium.register(f"tfrl/{name}", f"tfrl.envs.tasks:{maker}", max_episode_steps=limit)

"""The Gymnasium ids of the built-in tasks."""

import gymnasium

# For each name: what makes it in Python, what makes it in TensorFlow, and its time limit.
_TASKS = {
    "StatelessCartPole": ("stateless_cart_pole", "StatelessCartPole", 500),
    "StatelessPendulum": ("stateless_pendulum", "StatelessPendulum", 200),
    "Recall": ("Recall", "Recall", None),
    "TMaze": ("TMaze", "TMaze", None),
}


def register_tasks() -> None:
    for name, (python, graph, limit) in _TASKS.items():
        for suffix, entry in [("", f"tasks:{python}"), ("Graph", f"graph_tasks:{graph}")]:
            if (env_id := f"tfrl/{name}{suffix}-v0") not in gymnasium.registry:
                gymnasium.register(env_id, f"tfrl.envs.{entry}", max_episode_steps=limit)

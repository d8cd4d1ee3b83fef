"""A pool of processes that may fail. It knows nothing of reinforcement learning."""

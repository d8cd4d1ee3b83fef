"""Making and batching environments, and the built-in tasks."""

"""Sampling: the fragment, the worker that fills it, and the pool that keeps workers alive."""

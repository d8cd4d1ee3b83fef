"""Sampling: the workers that play environments and fill fragments."""

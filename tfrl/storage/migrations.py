"""Brings what earlier releases stored into today's form."""

from collections.abc import Mapping
from typing import Any

import numpy as np


def _no_range(variable: Any) -> np.ndarray:
    """Its low end is above its high end, so it holds no input back."""
    return np.stack([np.ones(variable.shape[1:]), np.zeros(variable.shape[1:])]).astype(np.float32)


def _is_range(name: str) -> bool:
    return name.endswith("range/seen")


def with_ranges(weights: Mapping[str, Any], variables: Mapping[str, Any]) -> dict[str, Any]:
    """Weights from 0.2.0 and before lack the ranges of their inputs."""
    return {name: _no_range(x) for name, x in variables.items() if _is_range(name)} | dict(weights)


def vectors_with_ranges(vectors: np.ndarray, variables: Mapping[str, Any]) -> np.ndarray:
    """The same for `[N, size]` flat copies of `variables`, such as self-play's opponents."""
    parts = [
        _no_range(x).ravel() if _is_range(name) else np.full(np.prod(x.shape, dtype=int), np.nan)
        for name, x in variables.items()
    ]
    whole = np.tile(np.concatenate(parts, dtype=np.float32), (len(vectors), 1))
    if (stored := np.isnan(whole[0])).sum() != vectors.shape[1]:
        return vectors
    whole[:, stored] = vectors
    return whole

"""Logs whose inputs are correlated within an episode, healthy or with a known fault."""

import numpy as np

NAMES = ["Level", "Site", "Demand", "Count", "Clock", "Rare"]


def inputs(seed, episodes=100, length=100):
    """`[episodes, length, 6]`: a slow wave, a site's own level, a heavy tail, whole numbers, a
    trend, and a rare event."""
    random, size = np.random.default_rng(seed), (episodes, length)
    waves = random.normal(size=(2, *size))
    for t in range(1, length):
        waves[..., t] = 0.9 * waves[..., t - 1] + 0.436 * waves[..., t]
    site = random.normal(size=(episodes, 1))
    columns = [
        20 + 5 * waves[0],
        0.7 * site + 0.7 * random.normal(size=size),
        300 * np.exp(waves[1]),
        random.poisson(4 + np.abs(site), size),
        np.arange(length) + random.normal(size=size),
        (random.random(size) < 0.01) * random.exponential(size=size),
    ]
    return np.stack(columns, -1).astype(np.float32)


def with_fault(x, fault, column):
    """`x` is `[..., inputs]`. A number is another unit."""
    rows = x.reshape(-1, x.shape[-1]).copy()
    own = rows[:, column]
    if fault == "stuck":  # For 50 steps.
        own[325:375] = own[325]
    elif fault == "sentinel":  # Once.
        own[507] = -9999
    else:
        own[:] = own + own.std() / 2 if fault == "shift" else own * fault
    return rows.reshape(x.shape)


FAULTS = [1000, 0.001, 3.281, 0.3048, "stuck", "sentinel", "shift"]

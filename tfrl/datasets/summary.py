"""What a data set holds, as numbers and as text."""

from typing import Any

import numpy as np

from tfrl.configs.logs import ROLES
from tfrl.datasets.episodes import NO_ENDS, Episodes
from tfrl.specs.spaces import Layout

_ORDER = [*ROLES, "done", "ignored"]


def summarize(episodes: Episodes) -> dict[str, Any]:
    """Counts and returns. `steps` includes `unfinished_steps`; the rest is of finished episodes."""
    returns, lengths = episodes.returns, episodes.ends - episodes.starts
    return {
        "episodes": len(episodes),
        "steps": episodes.steps,
        "return_mean": float(returns.mean()) if len(returns) else None,
        "return_min": float(returns.min()) if len(returns) else None,
        "return_max": float(returns.max()) if len(returns) else None,
        "unfinished_steps": int(lengths[~episodes.finished].sum()),
        "observation_space": " ".join(str(episodes.observation_space).split()),
        "action_space": " ".join(str(episodes.action_space).split()),
        "columns": {name: role for name, role in episodes.roles.items() if role != "ignored"},
        "ignored_columns": [name for name, role in episodes.roles.items() if role == "ignored"],
    }


def describe_columns(episodes: Episodes) -> list[str]:
    """A line for each role with its columns, and one for each text column with its categories."""
    found: dict[str, list[str]] = {}
    for name, role in sorted(episodes.roles.items(), key=lambda pair: _ORDER.index(pair[1])):
        found.setdefault(role, []).append(name)
    for space, root in (episodes.observation_space, "obs"), (episodes.action_space, "action"):
        layout = Layout(space, root)
        found |= {root: list(dict.fromkeys(layout.names))} if space.shape and layout.names else {}
        for field in (field for field in layout.fields if field.categories):
            found[f"{field.label} is"] = field.categories[:50] + ["..."] * len(
                field.categories[50:51]
            )
    lines = [f"{role:13} {', '.join(map(str, names))}" for role, names in found.items()]
    return ["".join(x if x.isprintable() else repr(x)[1:-1] for x in line) for line in lines]


def describe(episodes: Episodes) -> str:
    """The summary for people, with a histogram of returns."""
    facts = summarize(episodes)
    unfinished = facts["unfinished_steps"]
    note = " (inferred)" if episodes.inferred else ""
    lines = [
        *describe_columns(episodes),
        *[""] * bool(episodes.roles),
        f"episodes      {len(episodes)} ({episodes.terminated.sum()} terminated, "
        f"{episodes.truncated.sum()} truncated)",
        f"steps         {episodes.steps}"
        + (f" ({unfinished} in unfinished episodes)" if unfinished else ""),
        f"observations  {facts['observation_space']}{note}",
        f"actions       {facts['action_space']}{note}",
    ]
    if not len(episodes):
        return "\n".join([*lines, f"No episode is finished. {NO_ENDS}"])
    lengths = (episodes.ends - episodes.starts)[episodes.finished]
    for label, values in (("length", lengths), ("return", episodes.returns)):
        spread = f"mean {values.mean():.6g}, min {values.min():.6g}, max {values.max():.6g}"
        lines.append(f"{label:14}{spread}")
    return "\n".join([*lines, "", *_histogram(episodes.returns)])


def _histogram(returns: np.ndarray, bins: int = 10, width: int = 40) -> list[str]:
    edges = np.unique(np.linspace(returns.min(), returns.max(), bins + 1))
    edges = np.repeat(edges, 2) if len(edges) == 1 else edges
    counts = np.histogram(returns, edges)[0]
    bars = np.ceil(counts * width / counts.max()).astype(int)
    return [
        f"{low:>10.5g} to {high:<10.5g} {count:>6} {'#' * bar}".rstrip()
        for low, high, count, bar in zip(edges[:-1], edges[1:], counts, bars, strict=True)
    ]

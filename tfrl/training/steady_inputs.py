"""Names the inputs that hardly moved in training, and that the policy therefore cannot follow."""

from typing import Any

import numpy as np

from tfrl.specs.names import names_of

_NAMED = 8


def notice(network: Any, owner: str = "") -> str | None:
    found = []
    for encoder in network.encoder.fields:
        if encoder.picture or not encoder.normalizer:
            continue
        normalizer = encoder.normalizer
        low, high = normalizer.range.seen.numpy()
        for index in map(tuple, np.argwhere(normalizer.is_steady().numpy()).tolist()):
            place = f"[{', '.join(map(str, index))}]" if low.size > 1 else ""
            ends = dict.fromkeys(f"{x:.7g}" for x in (low[index], high[index]))
            names = names_of(encoder.field.space)
            label = names[index[0]] if names and index else f"{encoder.field.label}{place}"
            found.append(f"{label} ({' to '.join(ends)})")
    if not found:
        return None
    more = f", and {len(found) - _NAMED} more" if len(found) > _NAMED else ""
    return (
        f"These inputs{owner and ' of ' + owner} were constant, or nearly so, in training: "
        f"{', '.join(found[:_NAMED])}{more}. The policy takes any other value for the nearest "
        "that it saw. If it should respond to one, vary that input in training."
    )

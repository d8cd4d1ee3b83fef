"""What of a config may leave its run directory.

No list of names can tell a secret, so all text in the arguments of users' code is withheld, unless
`shared_keys` names it.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from tfrl.configs import plain
from tfrl.configs.common import Config
from tfrl.configs.wrappers import parts

WITHHELD = "<withheld>"


def shared(values: Mapping[str, Any]) -> dict[str, Any]:
    """A plain config, with a marker in place of each text that must stay in the run."""
    keys, found = values.get("shared_keys") or (), dict(values)
    keys = [keys] if isinstance(keys, str) else keys
    for name in found.keys() & {"env_config", "evaluation_env_config"}:
        found[name] = _without_text(found[name], keys)
    if isinstance(model := found.get("model"), Mapping):
        arguments = model.keys() & {"kwargs", "encoder_kwargs"}
        found["model"] = {**model, **{key: _without_text(model[key], keys) for key in arguments}}
        if isinstance(model.get("encoder"), Mapping):  # A Keras model, and its path.
            found["model"]["encoder"] = WITHHELD
    if found.get("wrappers"):
        found["wrappers"] = [
            {name: _without_text(arguments, keys)} if arguments else name
            for name, arguments in map(parts, found["wrappers"])
        ]
    return found


def _without_text(value: Any, keys: Collection[str], path: str = "") -> Any:
    if path and path in keys:
        return value
    if isinstance(value, Mapping) and plain.TYPED in value:  # A path, say, with its type's name.
        kind, bare = value[plain.TYPED]
        inner = _without_text(bare, keys, path)
        return WITHHELD if inner == WITHHELD else {plain.TYPED: [kind, inner]}
    if isinstance(value, Mapping):
        return {k: _without_text(x, keys, _joined(path, k)) for k, x in value.items()}
    if isinstance(value, list | tuple):
        return type(value)(_without_text(x, keys, path) for x in value)
    return value if isinstance(value, int | float | None) else WITHHELD


def leaves(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Each value in some arguments, with its dotted key. A list's items share their key."""
    if isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, _joined(path, key))
    elif isinstance(value, list | tuple):
        for item in value:
            yield from leaves(item, path)
    else:
        yield path, value


def withheld(arguments: Any) -> list[str]:
    """The dotted keys whose values are missing."""
    found = (key for key, x in leaves(arguments) if isinstance(x, str) and x == WITHHELD)
    return list(dict.fromkeys(found))


def filled(own: Mapping[Any, Any], given: Mapping[Any, Any]) -> dict[Any, Any]:
    """`own` with the `given` values. Those that fill a mapping's gaps leave the rest of it."""
    merged = {**own, **given}
    for key in own.keys() & given.keys():
        if isinstance(own[key], Mapping) and isinstance(given[key], Mapping) and withheld(own[key]):
            merged[key] = filled(own[key], given[key])
    return merged


def unknown_keys(config: Config) -> list[str]:
    """Those of `shared_keys` that name no argument."""
    evaluation = getattr(config, "evaluation_env_config", {})
    arguments = [config.env_config, evaluation, *(parts(x)[1] for x in config.wrappers)]
    arguments += [config.model.encoder_kwargs, getattr(config.model, "kwargs", {})]
    known = [f"{path}." for path, _ in leaves(arguments)]
    return [x for x in config.shared_keys if not any(k.startswith(f"{x}.") for k in known)]


def _joined(path: str, key: Any) -> str:
    return f"{path}.{key}" if path else str(key)

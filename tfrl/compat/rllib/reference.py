"""The manual's tables of keys, generated from those that the translation reads.

`python -m tfrl.compat.rllib.reference > docs/rllib-keys.md` writes the manual's page.
"""

import json
from collections.abc import Iterable

from tfrl.compat.rllib import keys, model_keys, unused_keys
from tfrl.compat.rllib.models import DNCMemory, GTrXLNet

_HEAD = """\
# Reference: RLlib's keys

Any other key that is also [a setting of tfrl](settings.md), such as `gamma` or `clip_param`, is
taken as it is. An unknown key is refused, and the error suggests the closest one. A `*` stands for
any text. This page is written by `python -m tfrl.compat.rllib.reference`."""


def _code(names: str | Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in (names.split() if isinstance(names, str) else names))


def _table(title: str, header: str, rows: Iterable[tuple[str, ...]]) -> str:
    lines = [f"| {header} |", "| --- " * len(header.split("|")) + "|"]
    return "\n".join([f"## {title}", "", *lines, *(f"| {' | '.join(row)} |" for row in rows)])


def _translated() -> Iterable[tuple[str, str]]:
    converted = keys.CONVERTED | model_keys.OTHERS
    others = {*" ".join(converted).split(), "framework"}
    for name, spellings in keys.SPELLINGS.items():
        if name not in others:
            yield _code(spellings), _code(name)
    for names, result in converted.items():
        every = [key for name in names.split() for key in (name, *keys.SPELLINGS.get(name, ()))]
        yield _code(every), result
    for switch, (core, table) in model_keys.MEMORIES.items():
        yield _code(switch), f"`model.name: {core}`"
        for key, (name, _) in table.items():
            yield _code(key), _code(f"model.{name}")
        for key, settings in model_keys.PREVIOUS[switch].items():
            yield _code(key), _code(f"model.{name}" for name in settings)
    for cls in (GTrXLNet, DNCMemory):
        for name in dict(cls.arguments.values()):
            arguments = [key for key, (own, _) in cls.arguments.items() if own == name]
            yield f"{cls.__name__}'s {_code(arguments)}", _code(f"model.{name}")


def as_markdown() -> str:
    refused = [
        (_code(names), "off" if harmless[0] is False else _code(map(json.dumps, harmless)), why)
        for names, (harmless, why) in unused_keys.REFUSED.items()
    ]
    no_effect = [(_code(names), why) for why, names in unused_keys.NO_EFFECT.items()]
    return "\n\n".join(
        [
            _HEAD,
            _table("Translated", "RLlib | tfrl", _translated()),
            _table("Refused", "Key | Unless | Because", refused),
            _table("Reported as having no effect", "Key | Because", no_effect),
        ]
    )


if __name__ == "__main__":
    print(as_markdown())

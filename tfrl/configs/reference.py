"""Every setting with its default and meaning, generated from the configs.

`python -m tfrl.configs.reference > docs/settings.md` writes the manual's page.
"""

import json
import textwrap
from collections.abc import Iterator, Mapping
from typing import Any

from tfrl.configs.base import Settings
from tfrl.configs.models import MODELS, CustomConfig
from tfrl.configs.plain import CONFIGS

Row = tuple[str, str, str]  # A setting, its defaults, and its meaning.


def _groups() -> Iterator[tuple[str, list[Row]]]:
    """Settings, grouped by the algorithms or models that have them."""
    families: list[tuple[str, Mapping[str, type[Settings]]]] = [
        ("", CONFIGS),
        ("model.", {**MODELS, "custom": CustomConfig}),
    ]
    for prefix, classes in families:
        groups: dict[tuple[str, ...], list[Row]] = {}
        for key in dict.fromkeys(key for cls in classes.values() for key in cls.model_fields):
            owners = {name: cls for name, cls in classes.items() if key in cls.model_fields}
            if key != "name":
                groups.setdefault(tuple(owners), []).extend(_rows(prefix, key, owners))
        for names, rows in sorted(groups.items(), key=lambda group: -len(group[0])):
            every = f"Every {'model' if prefix else 'algorithm'}"
            yield every if len(names) == len(classes) else ", ".join(names), rows


def _rows(prefix: str, key: str, owners: Mapping[str, type[Settings]]) -> Iterator[Row]:
    """One row for each meaning that the setting has."""
    meanings: dict[str, dict[str, list[str]]] = {}
    for name, cls in owners.items():
        fields = (getattr(base, "model_fields", {}).get(key) for base in cls.__mro__)
        meaning = next((field.description for field in fields if field and field.description), "")
        default: Any = cls.model_fields[key].get_default(call_default_factory=True)
        shown = json.dumps(getattr(default, "name", default))
        meanings.setdefault(meaning, {}).setdefault(shown, []).append(name)
    for meaning, defaults in meanings.items():
        ordered = sorted(defaults.items(), key=lambda pair: -len(pair[1]))
        parts = [f"{shown} ({', '.join(names)})" for shown, names in ordered]
        if len(meanings) == 1:
            parts[0] = ordered[0][0]
        yield prefix + key, "; ".join(parts), meaning


def as_text() -> str:
    lines = []
    for title, rows in _groups():
        lines += ["", f"Settings: {title}"]
        for key, default, meaning in rows:
            lines += [f"  {key}: {default}", textwrap.indent(textwrap.fill(meaning, 90), " " * 6)]
    return "\n".join(lines)


def as_markdown() -> str:
    lines = [
        "# Settings",
        "",
        "Give a setting to a config (`tfrl.PPOConfig(lr=3e-4)`), in a `--config` file, or as",
        "`--set=lr=3e-4`. This page is written by `python -m tfrl.configs.reference`.",
    ]
    for title, rows in _groups():
        lines += ["", f"## {title}", "", "| Setting | Default | Meaning |", "| --- | --- | --- |"]
        for key, default, meaning in rows:
            lines.append(f"| `{key}` | {default} | {' '.join(meaning.split())} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(as_markdown())

"""YAML as people type it: read strictly, within limits, and written so that it reads back."""

import contextlib
import functools
import io
import json
import re
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ruamel import yaml

from tfrl.base.encoding import open_text
from tfrl.base.errors import ConfigError, check_version

FORMAT_VERSION = 2  # Of every YAML file, and of the run directory that a config lies in.
MAX_BYTES = 1 << 20
MAX_DEPTH = 32
MAX_VALUES = 50_000  # Counted after aliases are expanded.

_BULK = "Keep bulk data in a file of its own, and give its path."
_TAG = "tag:yaml.org,2002:"
_NOTHING = r"(?!)"
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
# Part of the stored format, so no library's choice: dates and 0o17 are text, and 010 is ten.
_SCALARS = {
    "null": r"~|null|Null|NULL|",
    "bool": r"(?i)true|false|yes|no|on|off",  # As RLlib's files mean them.
    "int": rf"[-+]?{_DIGITS}",
    "float": rf"[-+]?(?:(?:{_DIGITS}(?:\.(?:{_DIGITS})?)?|\.{_DIGITS})(?:[eE][-+]?[0-9]+)?"
    r"|\.(?:inf|Inf|INF))|\.(?:nan|NaN|NAN)",
    "merge": r"<<",
    "str": r"(?s).*",
}


def _kind(scalar: str) -> str:
    return next(kind for kind, pattern in _SCALARS.items() if re.fullmatch(pattern, scalar))


class _Resolver(yaml.resolver.VersionedResolver):
    def __init__(self, texts: str, **options: Any) -> None:
        super().__init__(**options)
        self.texts = texts

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        if kind is yaml.ScalarNode and implicit[0] and not re.fullmatch(self.texts, value):
            return yaml.tag.Tag(suffix=_TAG + _kind(value))
        return super().resolve(kind, value, (False, True))


class _Composer(yaml.composer.Composer):
    """Counts values as it goes, since aliases let a small file stand for a huge one."""

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.count, self.sizes = 0, dict[yaml.Node, int]()

    def compose_node(self, parent: Any, index: Any) -> Any:
        before, is_alias = self.count, self.parser.check_event(yaml.AliasEvent)
        node = super().compose_node(parent, index)
        self.count += self.sizes.get(node, MAX_VALUES) if is_alias else 1  # It may hold itself.
        self.sizes[node] = self.count - before
        if self.count > MAX_VALUES:
            raise ValueError(f"it expands to more than {MAX_VALUES} values")
        return node

    def compose_mapping_node(self, anchor: Any) -> Any:
        node, seen = super().compose_mapping_node(anchor), dict[Any, Any]()
        for key, _ in node.value:
            if key.tag == _TAG + "bool" and str(key.value).lower() not in ("true", "false"):
                key.tag = _TAG + "str"  # An argument may be called `on`.
            # ruamel.yaml overlooks a repeated key beside `<<`.
            first = seen.setdefault((key.tag, key.value) if key.id == "scalar" else key, key)
            if first is not key:
                raise ValueError(
                    f"the key {key.value!r} is on line {first.start_mark.line + 1} and again on "
                    f"line {key.start_mark.line + 1}; keep one"
                )
        return node


class _Constructor(yaml.SafeConstructor):
    """Ours alone, so that what is added to it changes nobody else's YAML."""


class _Representer(yaml.SafeRepresenter):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_str(self, data: str) -> Any:
        is_plain = _kind(data) == "str" and data.isprintable()
        return self.represent_scalar(_TAG + "str", data, None if is_plain else '"')

    def represent_list(self, data: Any) -> Any:
        kind = "python/tuple" if isinstance(data, tuple) else "seq"
        return self.represent_sequence(_TAG + kind, data, flow_style=True)


_Constructor.add_constructor(_TAG + "int", lambda _, node: _whole(node.value))
# An environment may compare an argument with a tuple, so one must not come back as a list.
_Constructor.add_constructor(
    _TAG + "python/tuple", lambda self, node: tuple(self.construct_sequence(node, deep=True))
)
_Representer.add_representer(str, _Representer.represent_str)
_Representer.add_representer(list, _Representer.represent_list)
_Representer.add_representer(tuple, _Representer.represent_list)


def _load(text: str, texts: str) -> Any:
    if text.lstrip().startswith("{"):  # YAML misreads JSON's `Infinity` and escaped emoji.
        with contextlib.suppress(ValueError, RecursionError):  # YAML's reader says what is wrong.
            return json.loads(text, object_pairs_hook=_unique, parse_int=_whole)
    reader: Any = yaml.YAML(typ="safe", pure=True)
    reader.Resolver = functools.partial(_Resolver, texts)
    reader.Composer, reader.Constructor, reader.max_depth = _Composer, _Constructor, MAX_DEPTH
    return reader.load(text)


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(values := dict(pairs)) < len(pairs):
        raise ValueError("a key is repeated")
    return values


def _whole(digits: str) -> int:
    if abs(value := int(digits)) > sys.float_info.max:
        raise ValueError(f"the number {digits[:20]}... is too large")
    return value


def parse(text: str, source: object, texts: str = _NOTHING) -> Any:
    """The value that `text` stands for. `source` names it in errors. A scalar that matches the
    pattern `texts` is text, whatever it looks like."""
    if len(text) > MAX_BYTES:
        raise ConfigError(f"{source} is longer than the limit of {MAX_BYTES} characters.")
    try:
        value = _load(text, texts)
    except yaml.composer.MaxDepthExceededError:
        raise ConfigError(f"{source} has values nested more than {MAX_DEPTH} deep.") from None
    except yaml.error.MarkedYAMLError as error:
        mark = error.problem_mark
        where = f" at line {mark.line + 1}, column {mark.column + 1}" if mark else ""
        hint = " Indent with spaces, not tabs." if "\\t" in str(error.problem) else ""
        if found := re.search(r"\xa0|^\s*//", text, re.MULTILINE):
            line = text.count("\n", 0, found.end()) + 1
            what = "a no-break space" if found[0] == "\xa0" else "a // comment; use #"
            hint += f" Line {line} has {what}."
        raise ConfigError(f"{source} is not valid YAML{where}: {error.problem}.{hint}") from None
    except Exception as error:  # A tag or an escape can make the reader raise almost anything.
        raise ConfigError(f"{source} cannot be read: {error}.") from None
    require_small(value, str(source))
    return value


def read(path: str | Path, texts: str = _NOTHING) -> dict[str, Any]:
    """The mapping in a YAML or JSON file."""
    try:
        with Path(path).expanduser().open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise ConfigError(f"Cannot read the config {path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise ConfigError(f"{path} is larger than a config's limit of {MAX_BYTES} bytes.")
    values = parse(open_text(io.BufferedReader(io.BytesIO(data)), "replace").read(), path, texts)
    if "\ufffd" in repr(values) and "\ufffd".encode() not in data:
        raise ConfigError(f"{path} has a value that is not UTF-8. Save the file as UTF-8.")
    if values is not None and not isinstance(values, dict):
        raise ConfigError(f"{path} should hold settings as `key: value` lines.")
    values = {str(key): value for key, value in (values or {}).items()}
    check_version(values.get("format_version", FORMAT_VERSION), FORMAT_VERSION, path, ConfigError)
    return values


def require_small(value: Any, name: str) -> None:
    """Holds a value to the limits of a file, and stops at them even if it holds itself."""
    pending, count = [(value, 1)], 1
    while pending:
        value, depth = pending.pop()
        if isinstance(value, Mapping | list | tuple):
            inner = [*value, *value.values()] if isinstance(value, Mapping) else value
            count += len(inner)
            pending += [(item, depth + 1) for item in inner[:MAX_VALUES]]
        if count > MAX_VALUES or depth > MAX_DEPTH:
            raise ConfigError(
                f"{name} is past a config's limits of {MAX_VALUES:,} values and {MAX_DEPTH} "
                f"levels. {_BULK}"
            )


def dump(values: dict[str, Any]) -> str:
    """Refuses values past the limits, which `read` would not take back."""
    require_small(values, "The config")
    writer, stream = yaml.YAML(typ="safe", pure=True), io.StringIO()
    writer.Representer, writer.default_flow_style, writer.width = _Representer, False, MAX_BYTES
    writer.sort_base_mapping_type_on_output = False  # type: ignore[assignment]
    writer.version = (1, 1)  # Its quotes and its 1.0e-05 mean the same in 1.2, and to PyYAML.
    writer.dump(values, stream)
    text = stream.getvalue().removeprefix("%YAML 1.1\n---").lstrip()
    if len(text.encode()) > MAX_BYTES:
        raise ConfigError(f"As YAML, the config is past the limit of {MAX_BYTES:,} bytes. {_BULK}")
    return text

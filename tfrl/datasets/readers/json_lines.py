"""JSON with an object on each line, which holds one step or, as RLlib writes, a batch of steps."""

import functools
import itertools
import json
from collections.abc import Iterator
from typing import IO, Any

import numpy as np

from tfrl.base.errors import DataError
from tfrl.datasets import limits, mapping
from tfrl.datasets.columns import Chunk, Roles, lines_at, rows_from
from tfrl.datasets.readers import packed


def read(
    name: str, file: IO[str], columns: dict[str, Any], budget: limits.Budget
) -> Iterator[Chunk]:
    @functools.cache
    def resolve(*keys: str) -> Roles:
        return mapping.resolve(keys, columns, name)

    @functools.cache
    def rewards(*keys: str) -> list[str]:
        return [key for key in keys if mapping.role_of(key, columns) == "reward"]

    def is_batch(item: tuple[int, Any]) -> bool:
        return any(packed.is_array(item[1][key]) for key in rewards(*item[1]))

    keys: dict[str, Any] = {}  # A step may lack some.
    for batches, items in itertools.groupby(_records(name, file), is_batch):
        for number, batch in items if batches else ():
            place, roles = f"{name}, line {number}", resolve(*batch)
            get = functools.partial(_batch_column, batch, roles, place, budget)
            yield Chunk(roles, get, rows_from(place, 0))
        while steps := list(itertools.islice(items, limits.CHUNK_ROWS)):
            keys |= dict.fromkeys(key for _, step in steps for key in step)
            get = functools.partial(_step_column, steps, name, budget)
            yield Chunk(
                resolve(*keys), get, lines_at(name, np.array([n for n, _ in steps], np.int32))
            )


def _batch_column(batch: Any, roles: Roles, place: str, budget: limits.Budget, key: str) -> Any:
    value = packed.unpack_all(batch[key], place, budget)
    if isinstance(value, int | str) and key in (*roles.as_text, *roles.watched):  # Given once.
        return [value] * len(packed.unpack_all(batch[roles.sources["reward"]], place, budget))
    return value


def _step_column(steps: list[Any], name: str, budget: limits.Budget, key: str) -> list[Any]:
    return [packed.unpack_all(step.get(key), f"{name}, line {n}", budget) for n, step in steps]


def _records(name: str, file: IO[str]) -> Iterator[tuple[int, Any]]:
    """Each object and its line. An array stands for its elements."""
    is_first = True
    for number, line in enumerate(iter(lambda: limits.read_line(file, name), ""), 1):
        if line.isspace() or (line := line.removeprefix("\ufeff")).startswith(("```", "//")):
            continue
        try:
            try:
                value = json.loads(line)
            except json.JSONDecodeError as error:
                if not is_first or error.pos < len(line.rstrip()):
                    raise
                value = json.loads(line + file.read(limits.MAX_LINE))  # Laid out for reading.
        except RecursionError:
            raise DataError(f"{name}, line {number} is nested too deeply to read.") from None
        except json.JSONDecodeError as error:
            raise DataError(
                f"{name}, line {number + (error.lineno - 1) * is_first} is not valid JSON at "
                f"column {error.colno} ({error.msg}). Write one object on each line, with no "
                "trailing comma. If the file was cut off there, remove that line."
            ) from None
        is_first = False
        for record in value if isinstance(value, list) else [value]:
            if isinstance(record, dict) and isinstance(record.get("policy_batches"), dict):
                if (count := len(record["policy_batches"])) != 1:
                    raise DataError(f"{name}, line {number} has {count} policies; tfrl reads one.")
                (record,) = record["policy_batches"].values()
            if not isinstance(record, dict):
                raise DataError(f"{name}, line {number} must be a JSON object of columns.")
            for key in [key for key in ("info", "infos") if isinstance(record.get(key), dict)]:
                record |= {f"{key}.{part}": value for part, value in record.pop(key).items()}
            yield number, record

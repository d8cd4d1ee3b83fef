"""Arrow's columns, and Parquet with a row for each step, as RLlib and pandas write it."""

import functools
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import pyarrow as pa

from tfrl.base.errors import DataError
from tfrl.datasets import limits, mapping
from tfrl.datasets.columns import Chunk, Text, Where, rows_from
from tfrl.datasets.readers import decisions, packed


def read_parquet(
    name: str, stream: IO[bytes], columns: dict[str, Any], budget: limits.Budget
) -> Iterator[Any]:
    """Chunks, or a part of a decision log."""
    import pyarrow.parquet  # CSV does without it.

    file = pyarrow.parquet.ParquetFile(stream, buffer_size=1 << 16, pre_buffer=False)
    if header := (file.schema_arrow.metadata or {}).get(decisions.HEADER):
        _spend(file, file.schema_arrow.names, budget)
        yield decisions.Part(name, header, file.read(use_threads=False))
        return
    titles = file.schema_arrow.names
    if titles == ["item"]:
        raise DataError(
            f"{name} holds RLlib's serialised episodes, which tfrl does not read. Record with "
            "output_write_episodes=False, which writes a row for each step."
        )
    roles = mapping.resolve(titles, columns, name)
    used = list(dict.fromkeys([*mapping.listed(roles.sources), *roles.watched]))
    _spend(file, used, budget)
    first = 0
    for batch in file.iter_batches(limits.CHUNK_ROWS, columns=used, use_threads=False):
        where = rows_from(name, first)
        yield Chunk(roles, functools.partial(_values, batch, where, budget), where)
        first += len(batch)
    pa.default_memory_pool().release_unused()


def _spend(file: Any, titles: list[str], budget: limits.Budget) -> None:
    for group in map(file.metadata.row_group, range(file.num_row_groups)):
        for column in map(group.column, range(group.num_columns)):
            if any(f"{column.path_in_schema}.".startswith(f"{title}.") for title in titles):
                budget.spend(max(column.total_uncompressed_size, 4 * column.num_values))


def _values(batch: Any, where: Where, budget: limits.Budget, title: str) -> Any:
    found = values_of(batch[title], title)
    if isinstance(found, Text) and packed.is_array(found.names[0]):
        found = batch[title].to_pylist()
    if not isinstance(found, list):
        return found
    return [packed.unpack_all(row, where(index), budget) for index, row in enumerate(found)]


def values_of(column: Any, title: str, decimal_mark: str = ".") -> Any:
    """`Text`, an array where the column is a regular one of numbers or dates, or else its rows."""
    column = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
    if column.type in (pa.string(), pa.large_string()):
        coded = column.dictionary_encode("encode")
        cells = coded.dictionary.cast(pa.large_binary()).to_pylist()
        names = [(cell or b"").decode(errors="surrogateescape") for cell in cells]
        return Text(_array(coded.indices), names, title, decimal_mark)
    # Ray stores arrays as lists, under a type of its own.
    flat, shape = getattr(column, "storage", column), [len(column)]
    while hasattr(flat, "value_lengths") and not flat.null_count:
        if len(lengths := np.unique(_array(flat.value_lengths()))) != 1:
            break
        flat, shape = flat.flatten(), [*shape, lengths[0]]
    if pa.types.is_time(flat.type):  # Of the day.
        flat = flat.cast(pa.time64("us"), safe=False).view(pa.int64())
    is_regular = pa.types.is_primitive(flat.type) and not flat.null_count and flat.type != pa.null()
    return (
        _array(flat).reshape(shape)
        if is_regular or flat.type == pa.float64()
        else column.to_pylist()
    )


def _array(column: Any) -> np.ndarray:
    """`to_numpy` imports pandas, which takes longer than reading a million rows."""
    if column.null_count or pa.types.is_duration(column.type):
        return column.to_numpy(zero_copy_only=False)
    if pa.types.is_temporal(column.type):
        instants = column.cast(pa.timestamp("us"), safe=False)
        return np.from_dlpack(instants.view(pa.int64())).view("M8[us]")
    if column.type == pa.bool_():
        return np.from_dlpack(column.cast(pa.uint8())).view(bool)
    return np.from_dlpack(column)

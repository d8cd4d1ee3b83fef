"""RLlib's packed columns: base64 of an LZ4 frame of a pickled array.

Nothing that a pickle names is imported or called: it gets the inert stubs below instead.
"""

import base64
import io
import pickle
import pickletools
import re
from typing import Any

import numpy as np

from tfrl.base.errors import DataError, Error, import_extra
from tfrl.datasets import limits

_PREFIX = "BCJNG"  # LZ4's magic number in base64.
_MAX_OPCODES = 500  # An array takes about 60.
_NOT_AN_ARRAY = "its pickle is not an array of numbers"


class _Dtype:
    def __init__(self, code: Any, *_: Any) -> None:
        if not re.fullmatch("[biuf][1248]", code):
            raise ValueError(_NOT_AN_ARRAY)
        self.code = code

    def __setstate__(self, state: Any) -> None:
        self.dtype = np.dtype(self.code).newbyteorder(state[1])


class _Array:
    def __setstate__(self, state: Any) -> None:
        _, shape, dtype, fortran, data = state
        data = data.encode("latin1") if isinstance(data, str) else data  # Before protocol 3.
        self.array = np.frombuffer(data, dtype.dtype).reshape(shape, order="F" if fortran else "C")


def _from_buffer(data: Any, dtype: Any, shape: Any, order: Any, axes: Any = None) -> _Array:
    stub = _Array()
    stub.__setstate__((1, shape, dtype, order == "F", data))
    stub.array = stub.array if axes is None else stub.array.transpose(axes)
    return stub


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        """By name alone, since the modules vary with the versions of NumPy and Ray."""
        stubs = {
            "dtype": _Dtype,
            "ndarray": None,
            "_reconstruct": lambda *_: _Array(),
            "_frombuffer": _from_buffer,
            "_numpy_frombuffer": _from_buffer,
            "encode": lambda text, _: text,
        }
        if name not in stubs:
            raise ValueError(f"{_NOT_AN_ARRAY}, and would call {module[:80]}.{name[:80]}")
        return stubs[name]


def _is_packed(value: Any) -> bool:
    return isinstance(value, str | bytes) and value[:5] in (_PREFIX, _PREFIX.encode())


def is_array(value: Any) -> bool:
    return isinstance(value, list) or _is_packed(value)


def unpack_all(value: Any, place: str, budget: limits.Budget) -> Any:
    """`value` with its packed parts as arrays."""
    if _is_packed(value):
        return _unpack(value, place, budget)
    if isinstance(value, dict):
        return {key: unpack_all(part, place, budget) for key, part in value.items()}
    if isinstance(value, list) and value and _is_packed(value[0]):
        return tuple(unpack_all(part, place, budget) for part in value)
    return value


def _unpack(text: str | bytes, place: str, budget: limits.Budget) -> np.ndarray:
    lz4 = import_extra("lz4.frame", "data")
    try:
        data = bytearray()
        with lz4.open(io.BytesIO(base64.b64decode(text, validate=True))) as file:
            while block := file.read(1 << 16):
                budget.spend(len(block))
                data += block
        if not data.startswith((b"\x80", b"c")):
            raise ValueError(
                "it holds no pickle. Until 2020 Ray packed with pyarrow.serialize, which Arrow has "
                "removed. Write the file again with that Ray and output_compress_columns=[]"
            )
        return _unpickle(bytes(data))
    except Error:
        raise
    except Exception as error:  # Damage can make either library raise almost anything.
        raise DataError(f"{place}: a packed column cannot be read: {error}.") from None


def _unpickle(data: bytes) -> np.ndarray:
    # A few opcodes could fill the memory with a huge index, or hash a huge key for ever.
    for count, (opcode, argument, _) in enumerate(pickletools.genops(data)):
        index: Any = argument if "PUT" in opcode.name else 0
        if max(count, index) > _MAX_OPCODES or re.search("DICT|SET|ITEM|EXT", opcode.name):
            raise ValueError(_NOT_AN_ARRAY)
    stub = _Unpickler(io.BytesIO(data), encoding="latin1").load()
    if not isinstance(stub, _Array):
        raise ValueError(_NOT_AN_ARRAY)
    return stub.array

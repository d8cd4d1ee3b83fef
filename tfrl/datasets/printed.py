"""Values in cells of text, as Python, NumPy, PyTorch and TensorFlow print them. Nothing is run."""

import ast
import contextlib
import json
import re
from typing import Any

_WRAPPER = re.compile(r"array|[tT]ensor|Array|(Ordered)?[dD]ict|(u?int|float|bool)\d*_?")
# Brackets, a call, or parentheses around more than one number: (2) may stand for -2.
_PRINTED = re.compile(rf"(?s)[\[{{]|<tf\.|np\.|(\w+\.)*({_WRAPPER.pattern})\(|\(.*[\[(,]")
_NO_COMMA = re.compile(r"(?<=[\w.\])])\s+(?=[-+]?[\w.\[(])")
_CONSTANTS = {"true": True, "false": False}
_MAX_LENGTH = 1 << 22  # Python's parser takes hundreds of bytes for each number.


def is_printed(text: str) -> bool:
    return bool(_PRINTED.match(text))


def parse(text: str) -> Any:
    """Numbers in lists and dicts, or a `ValueError` whose words can follow the cell."""
    with contextlib.suppress(ValueError, RecursionError):  # The usual case, and far quicker.
        spaced = text if "," in text else _NO_COMMA.sub(",", text)
        return json.loads(re.sub(r"(?<=\d)\.(?!\d)", ".0", spaced))
    # `print` leaves the commas out of an array, which may stand within a call that has some.
    source = re.sub(r"\[[^,'\"]*\]", lambda array: _NO_COMMA.sub(",", array[0]), text)
    source = re.sub(r"<(tf\.Tensor): [^<>]*?numpy=([^<>]*)>", r"\1(\2)", source)
    with contextlib.suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
        if len(source) <= _MAX_LENGTH:
            return _value(ast.parse(re.sub(r"<\w+>", "None", source), mode="eval").body)
    if "..." in text:
        raise ValueError("which was shortened when it was printed. Log it with .tolist()")
    raise ValueError("which is not a whole list of finite numbers")


def _value(node: ast.expr | None) -> Any:
    match node:
        case ast.Constant(int() | float() | str() as value):
            return value
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            return -_value(operand) if isinstance(sign, ast.USub) else +_value(operand)
        case ast.List(parts) | ast.Tuple(parts):
            return [_value(part) for part in parts]
        case ast.Dict(keys, values):
            return dict(zip(map(_value, keys), map(_value, values), strict=True))
        case ast.Name(name) | ast.Attribute(attr=name) if name.lower().strip("_") in _CONSTANTS:
            return _CONSTANTS[name.lower().strip("_")]
        case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [first, *_]):
            if _WRAPPER.fullmatch(name):
                return dict(_value(first)) if name.endswith("ict") else _value(first)
    raise ValueError

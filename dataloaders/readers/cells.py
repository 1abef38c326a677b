"""Converts cell values from numpy, pandas and Arrow to built-in lists, dicts and None."""

import ast
import json
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np

from halotune.dataloaders.example import MAX_NESTING

_STRING = r""""(?:[^"\\]|\\.)*+"?|'(?:[^'\\]|\\.)*+'?"""
_BRACKETS = re.compile(rf"{_STRING}|[][{{}}]", re.DOTALL)
_NUMPY_STYLE = re.compile(
    rf"""({_STRING})|array(?=\()|,\s*dtype=[^)]*+|(?<=[\w.'")\]}}])(\s++)(?=[\w'"[{{-])""", re.DOTALL
)


def is_missing(value: Any) -> bool:
    """pandas writes NaN where a cell has no value."""
    return value is None or (isinstance(value, float) and value != value)


def is_empty(value: Any) -> bool:
    return not value.strip() if isinstance(value, str) else is_missing(value)


def to_builtin(value: Any, depth: int = 0) -> Any:
    """Converts a value that a user's loader returned."""
    if type(value) is str or depth > MAX_NESTING + 1:  # Deeper ones are refused if their column is used.
        return value
    if isinstance(value, Mapping):
        return {key: to_builtin(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [to_builtin(item, depth + 1) for item in value]
    if isinstance(value, np.ndarray):  # How pandas holds Arrow's lists.
        return without_nulls(to_builtin(value.tolist(), depth))
    if isinstance(value, np.generic):
        return value.item()
    return None if type(value).__name__ == "NAType" else value


def without_nulls(value: Any) -> Any:
    """Arrow gives every object in a column the keys of all of them."""
    if isinstance(value, dict):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def parse_literal(text: str) -> Any:
    """A list or a dict that was written as JSON, or printed by Python or numpy. None if it is none of these."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    # numpy leaves out the commas, and writes an inner list as array([...], dtype=object).
    as_python = _NUMPY_STYLE.sub(lambda match: match[1] or ("," if match[2] else ""), text)
    with (
        suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError),
        warnings.catch_warnings(action="ignore"),
    ):
        value = ast.literal_eval(as_python.strip())
        return value if as_python == text else without_nulls(value)
    return None


def has_trailing_text(text: str) -> bool:
    """Whether anything follows the list or dict that the text starts with."""
    marks = [match for match in _BRACKETS.finditer(text) if match[0][0] not in "\"'"]
    depths = accumulate(1 if match[0] in "[{" else -1 for match in marks)
    end = next((match.end() for match, depth in zip(marks, depths, strict=True) if not depth), len(text))
    return bool(text[end:].strip())

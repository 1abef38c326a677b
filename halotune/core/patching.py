"""The one way in which halotune changes another library's modules or objects."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_ABSENT = object()


@contextmanager
def patch(target: Any, name: str, value: Any) -> Iterator[None]:
    """Sets an attribute, or a dict's item, until the block ends. An instance then gets its class's method back."""
    members = target if isinstance(target, dict) else vars(target)
    original, members[name] = members.get(name, _ABSENT), value
    try:
        yield
    finally:
        if original is _ABSENT:
            members.pop(name, None)
        else:
            members[name] = original

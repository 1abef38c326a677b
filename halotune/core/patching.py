"""The one way in which halotune changes another library's modules or objects."""

from contextlib import ExitStack
from typing import Any


def patch(target: Any, name: str, value: Any) -> ExitStack:
    """Sets an attribute, or a dict's item, at once. Leaving the returned context, or closing it, undoes that."""
    members, undo = target if isinstance(target, dict) else vars(target), ExitStack()
    if name in members:
        undo.callback(members.__setitem__, name, members[name])
    else:  # An instance gets its class's method back.
        undo.callback(members.pop, name, None)
    members[name] = value
    return undo

"""Turns a few elementwise operations into one GPU kernel, where that works and gives the same result."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halotune.core.console import log
from halotune.core.errors import first_line
from halotune.runtime.devices import is_out_of_memory

# On a CPU, compiling takes longer than most runs would gain.
COMPILERS = {"cuda": "inductor"}
# On less than this, calling a compiled function costs more than it saves.
LEAST_VALUES = 1 << 17

Function = Callable[..., Any]


class compiled:
    """Decorates a function that leaves its arguments as they are. Its shapes are dynamic, so it is compiled few times.

    The first call with each kind of arguments runs both forms, and the plain one is kept if they differ.
    """

    def __init__(self, plain: Function) -> None:
        self.plain = plain
        self.chosen: dict[Any, Function] = {}

    def __call__(self, *arguments: Any) -> Any:
        if arguments[0].device.type not in COMPILERS or arguments[0].numel() < LEAST_VALUES:
            return self.plain(*arguments)
        arguments = tuple(one.detach() if isinstance(one, Tensor) else one for one in arguments)
        kind = tuple((one.dtype, one.ndim) if isinstance(one, Tensor) else one for one in arguments)
        with torch.autocast(arguments[0].device.type, enabled=False):
            if kind not in self.chosen:
                expected = self.plain(*arguments)
                if not all(part.isfinite().all() for part in _parts(expected)):  # An overflow can show nothing.
                    return expected
                self.chosen[kind] = torch.compile(self.plain, backend=COMPILERS[arguments[0].device.type], dynamic=True)
                return self._tried(kind, arguments, expected)
            return self._tried(kind, arguments, None)

    def _tried(self, kind: Any, arguments: tuple[Any, ...], expected: Any) -> Any:
        try:
            result = self.chosen[kind](*arguments)
            if expected is not None and not all(map(agree, _parts(result), _parts(expected))):
                raise ArithmeticError("its result differs")
            return result
        except Exception as error:  # Whatever stops the compiler, such as a machine without a C compiler.
            if is_out_of_memory(error) or self.chosen[kind] is self.plain:
                raise
            log(f"{self.plain.__name__.strip('_')} runs uncompiled, which is slower: {first_line(error)}")
            self.chosen[kind] = self.plain
            return self.plain(*arguments)


def agree(got: Tensor, expected: Tensor) -> bool:
    """Up to rounding."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    allowed = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    return bool(torch.dist(got.float(), expected.float()) <= allowed * expected.float().norm())


def _parts(result: Any) -> list[Tensor]:
    return [part for part in (result if isinstance(result, tuple) else [result]) if part is not None]

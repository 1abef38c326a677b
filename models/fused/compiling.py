"""Fuses elementwise operations with torch.compile, and falls back to eager mode if that fails or differs."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from halotune.core.console import log
from halotune.core.errors import first_line
from halotune.runtime.devices import is_out_of_memory

# On a CPU, compiling takes longer than most runs would gain.
COMPILERS = {"cuda": "inductor"}
# On fewer elements, calling a compiled function costs more than it saves.
LEAST_VALUES = 1 << 17

Function = Callable[..., Any]


class compiled:
    """Decorates a function that does not modify its arguments. Shapes are dynamic, so it rarely recompiles.

    The first call with each signature runs both the eager and the compiled function, and keeps eager if they differ.
    """

    def __init__(self, plain: Function) -> None:
        self.plain = plain
        self.chosen: dict[Any, Function] = {}

    def __call__(self, *arguments: Any) -> Any:
        if arguments[0].device.type not in COMPILERS or arguments[0].numel() < LEAST_VALUES:
            return self.plain(*arguments)
        arguments = tuple(one.detach() if isinstance(one, Tensor) else one for one in arguments)
        signature = tuple((one.dtype, one.ndim) if isinstance(one, Tensor) else one for one in arguments)
        with torch.autocast(arguments[0].device.type, enabled=False):
            if signature not in self.chosen:
                expected = self.plain(*arguments)
                if not all(part.isfinite().all() for part in _parts(expected)):  # An overflow cannot be compared.
                    return expected
                self.chosen[signature] = torch.compile(
                    self.plain, backend=COMPILERS[arguments[0].device.type], dynamic=True
                )
                return self._call_or_fall_back(signature, arguments, expected)
            return self._call_or_fall_back(signature, arguments, None)

    def _call_or_fall_back(self, signature: Any, arguments: tuple[Any, ...], expected: Any) -> Any:
        try:
            result = self.chosen[signature](*arguments)
            if expected is not None and not all(map(agree, _parts(result), _parts(expected))):
                raise ArithmeticError("its result differs")
            return result
        except Exception as error:  # Whatever stops the compiler, such as a machine without a C compiler.
            if is_out_of_memory(error) or self.chosen[signature] is self.plain:
                raise
            log(f"{self.plain.__name__.strip('_')} runs uncompiled, which is slower: {first_line(error)}")
            self.chosen[signature] = self.plain
            return self.plain(*arguments)


def agree(got: Tensor, expected: Tensor) -> bool:
    """Whether they are equal up to rounding."""
    if got.shape != expected.shape or got.dtype != expected.dtype:
        return False
    allowed = max(1e-4, 4 * torch.finfo(expected.dtype).eps)
    return bool(torch.dist(got.float(), expected.float()) <= allowed * expected.float().norm())


def _parts(result: Any) -> list[Tensor]:
    return [part for part in (result if isinstance(result, tuple) else [result]) if part is not None]

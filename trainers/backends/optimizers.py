"""Optimizers by name."""

import inspect
import warnings
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from halotune.core.errors import UsageError, did_you_mean, first_line
from halotune.models.quantization import require_bitsandbytes
from halotune.settings import OptimizerSettings

MakeOptimizer = Callable[[Iterable[nn.Parameter]], Optimizer]


def is_8bit(name: str) -> bool:
    return "8bit" in name.lower()


def optimizer_factory(settings: OptimizerSettings) -> MakeOptimizer:
    """Tries the optimizer on two small weights, so that a mistake is found before the model loads."""
    optimizer_class = _find(settings.optimizer)
    for key in settings.optimizer_args.keys() & {"lr", "weight_decay"}:
        raise UsageError(f"optimizer_args.{key} has a setting of its own: {key}.")
    accepted = inspect.signature(optimizer_class).parameters
    options: dict[str, Any] = {"fused": True} if optimizer_class in (torch.optim.Adam, torch.optim.AdamW) else {}
    if "weight_decay" in accepted or settings.weight_decay:
        options |= {"weight_decay": settings.weight_decay}
    given = {key: tuple(value) if isinstance(value, list) else value for key, value in settings.optimizer_args.items()}
    make = partial(optimizer_class, lr=1.0, **options | given)  # The schedule sets the rate before each update.

    weights = [nn.Parameter(torch.ones(2, 2)), nn.Parameter(torch.ones(2))]
    for weight in weights:
        weight.grad = torch.ones_like(weight)
    try:
        with warnings.catch_warnings(action="ignore"):
            optimizer = make(weights)
            if not is_8bit(settings.optimizer):
                optimizer.step()
    except (TypeError, ValueError, LookupError, RuntimeError) as error:
        problem = f"optimizer={settings.optimizer} cannot train a model with these settings: {first_line(error)}"
        raise UsageError(problem) from None
    return make


def _find(name: str) -> Callable[..., Optimizer]:
    library = torch.optim
    if is_8bit(name):
        require_bitsandbytes(f"optimizer={name}")
        from bitsandbytes import optim as library  # type: ignore[no-redef]
    members = inspect.getmembers(library, inspect.isclass)
    classes = {key: value for key, value in members if issubclass(value, Optimizer) and value is not Optimizer}
    for key, value in classes.items():
        if key.lower() == name.lower().replace("_", ""):
            return value
    raise UsageError(
        f"There is no optimizer={name}.{did_you_mean(name, classes)} "
        "Use a name from torch.optim, or an 8-bit one such as AdamW8bit or PagedAdamW8bit."
    )

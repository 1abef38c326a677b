"""How a setting is declared: its default, its bounds, and whether it is part of a run's identity."""

from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Any, ClassVar, Literal

Auto = Literal["auto"]
Precision = Literal["fp32", "bf16", "fp16"]
Identity = Literal["always", "never", "if_set", "if_eval"]


def setting(default: Any, identity: Identity, **bounds: float) -> Any:
    """A field. A callable `default` is a factory, and `bounds` have pydantic's names: gt, ge, lt, le.

    `identity` says when the value counts towards a training run's name, and must be the same for it to resume:
    "never" if it cannot change the weights, or names a file whose content counts instead;
    "if_set" when it differs from the default, which a new setting must use so that stored runs keep their names;
    "if_eval" when evaluation steers the training.
    """
    metadata = {"identity": identity, **bounds}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def limited(default: Any, **bounds: float) -> Any:
    """A bounded field of a loss or of a nested group. It counts towards the identity if its group does."""
    return field(default=default, metadata=bounds)


class Checked:
    """A dataclass that refuses unknown keys, and numbers that are not finite."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "coerce_numbers_to_str": True, "allow_inf_nan": False}


def is_among(setting: str, names: Iterable[str]) -> bool:
    """Whether it is named, or is in a group that is."""
    return any(f"{setting}.".startswith(f"{name}.") for name in names)


def dotted(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"model": {"batch_size": 32}} as {"model.batch_size": 32}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat

"""How a setting is declared: its default, its bounds, and whether it is part of a run's identity."""

from collections.abc import Iterable, Mapping
from dataclasses import field
from typing import Any, ClassVar, Literal

Auto = Literal["auto"]
Precision = Literal["fp32", "bf16", "fp16"]
Identity = Literal["always", "never", "if_set", "if_eval"]


def setting(default: Any, identity: Identity, **bounds: float) -> Any:
    """A field. A callable `default` is a factory, and `bounds` have pydantic's names: gt, ge, lt, le.

    `identity` says when the value is part of a training run's identity, which names the run and must match to resume.
    "never": it cannot change the weights, or it names a file whose content is hashed instead;
    "if_set": only when it differs from the default. A new setting must use this, so that stored runs keep their names;
    "if_eval": only when evaluation affects training, through schedule=plateau or early stopping.
    """
    metadata = {"identity": identity, **bounds}
    if callable(default):
        return field(default_factory=default, metadata=metadata)
    return field(default=default, metadata=metadata)


def limited(default: Any, **bounds: float) -> Any:
    """A field with bounds, in a loss or a nested group. It is part of the identity if its group is."""
    return field(default=default, metadata=bounds)


class Checked:
    """A dataclass that refuses unknown keys, and numbers that are not finite."""

    __pydantic_config__: ClassVar[Any] = {"extra": "forbid", "coerce_numbers_to_str": True, "allow_inf_nan": False}


def is_among(setting: str, names: Iterable[str]) -> bool:
    """Whether `names` includes the setting, or a group that contains it."""
    return any(f"{setting}.".startswith(f"{name}.") for name in names)


def dotted(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """{"model": {"batch_size": 32}} as {"model.batch_size": 32}."""
    flat: dict[str, Any] = {}
    for key, value in tree.items():
        flat |= dotted(value, f"{prefix}{key}.") if isinstance(value, dict) and value else {f"{prefix}{key}": value}
    return flat

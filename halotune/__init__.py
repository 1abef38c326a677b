"""Align language models with demonstrations, pairs, or thumbs up and down."""

__lazy_modules__ = ["halotune.models.restore"]

import os
from typing import Any

from halotune.models.restore import restore


def load(path: str | os.PathLike[str], *, trust_remote_code: bool = False) -> Any:
    """Loads the model from a run folder, or its FINAL/ or adapter/, on the CPU and ready to generate.

    LoReFT models load only this way. A QLoRA adapter is put on the dequantized weights that it was trained on.
    """
    return restore(os.fspath(path), trust_remote_code)

"""Scores from the user's own Python function."""

import inspect
import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from halotune.core.errors import UsageError
from halotune.core.user_code import import_object, is_import_path, source_of
from halotune.labelers.labeler import Labeler, Sample, ShouldStop, Verdicts


class Function(Labeler):
    def __init__(self, path: str) -> None:
        if not is_import_path(path) or path.endswith(".py"):
            raise UsageError(f"labeler.function={path} is not an import path. Write FILE.py:NAME or MODULE.NAME.")
        self.path, self.function = path, import_object(path, "labeler.function")
        try:
            inspect.signature(self.function).bind("a prompt", "a completion")
        except TypeError:
            raise UsageError(f"labeler.function={path} must take two arguments: prompt and completion.") from None

    def identity(self) -> Any:
        name = self.path.replace(":", ".").rpartition(".")[2]
        return name, source_of(self.function if inspect.isroutine(self.function) else type(self.function))

    def verdicts(self, samples: Mapping[str, Sample], should_stop: ShouldStop) -> Verdicts:
        for key, sample in samples.items():
            if should_stop():
                return
            try:
                score = self.function(deepcopy(sample.prompt.as_written), sample.text)
            except Exception as error:
                error.add_note(
                    f"In {self.path}, for {sample.prompt.place}. A prompt is a string or a list of messages."
                )
                raise
            if not (score is None or (hasattr(score, "__float__") and not np.ndim(score))):
                raise UsageError(
                    f"labeler.function={self.path} returned {score!r:.60} for {sample.prompt.place}. "
                    "It must return a number, True or False, or None where it has no verdict."
                )
            is_read = score is not None and math.isfinite(score)
            yield {"id": key, "score": float(score) if is_read else None, "said": None if is_read else repr(score)}

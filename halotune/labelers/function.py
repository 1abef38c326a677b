"""Scores replies with the user's Python function."""

import inspect
import math
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import numpy as np

from halotune.core.errors import UsageError
from halotune.core.user_code import import_object, is_import_path, source_of
from halotune.labelers.labeler import Labeler, Sample, ShouldStop, Verdicts


class FunctionLabeler(Labeler):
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
            prompt = sample.prompt
            try:
                score = self.function(deepcopy(prompt.string_or_messages), sample.text)
            except Exception as error:
                error.add_note(f"In {self.path}, for {prompt.place}. A prompt is a string or a list of messages.")
                raise
            if not (score is None or (hasattr(score, "__float__") and not np.ndim(score))):
                raise UsageError(
                    f"labeler.function={self.path} returned {score!r:.60} for {prompt.place}. "
                    "It must return a number, True or False, or None to skip the reply."
                )
            is_valid = score is not None and math.isfinite(score)
            yield {"id": key, "score": float(score) if is_valid else None, "said": None if is_valid else repr(score)}

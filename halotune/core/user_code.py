"""Imports a user's own loader or loss, named as `package.module.name`, `package.module:name` or `file.py:name`."""

import inspect
import re
import sys
from importlib import import_module
from pathlib import Path
from typing import Any

from halotune.core.errors import UsageError, did_you_mean


def is_import_path(text: str) -> bool:
    return re.fullmatch(r"(.+\.py:|[A-Za-z_][\w.]*[.:])[A-Za-z_]\w*", text) is not None


def is_ours(path: str) -> bool:
    """Whether it names halotune's own code, the only code that a saved config is allowed to import."""
    return path.startswith("halotune.trainers.")


def import_object(path: str, setting: str) -> Any:
    if is_ours(path) and not re.fullmatch(r"[\w.]+(?<!\.py):?\w+", path):  # A file path could lead anywhere.
        raise UsageError(f"{setting}={path} starts like halotune's own import paths, but is none of them.")
    location, _, name = path.rpartition(":" if ":" in path else ".")
    folder = Path(location).expanduser().resolve().parent if location.endswith(".py") else Path.cwd()
    module_name = Path(location).stem if location.endswith(".py") else location
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"{setting}: there is no file {path}, and no Python module {location} to take {name} from."
        ) from None
    if location.endswith(".py") and Path(module.__file__ or "").resolve().parent != folder:
        raise UsageError(f"{setting}: another module is already named {module_name}. Rename {location}.")
    if not callable(getattr(module, name, None)):
        raise UsageError(f"{setting}: {location} has no function or class {name}.{did_you_mean(name, dir(module))}")
    return getattr(module, name)


def source_of(code: Any) -> str:
    """The whole file that defines it, since it may call other functions there."""
    return Path(inspect.getfile(code)).read_text(encoding="utf-8")

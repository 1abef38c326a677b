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
    """Whether it names halotune's own code, the only kind that a run's folder may name."""
    return path.startswith("halotune.trainers.")


def import_object(path: str, setting: str) -> Any:
    if is_ours(path) and not re.fullmatch(r"[\w.]+(?<!\.py):?\w+", path):  # A file's path can lead anywhere from there.
        raise UsageError(f"{setting}={path} begins as halotune's own do, but is none of them.")
    where, _, name = path.rpartition(":" if ":" in path else ".")
    folder = Path(where).expanduser().resolve().parent if where.endswith(".py") else Path.cwd()
    module_name = Path(where).stem if where.endswith(".py") else where
    if str(folder) not in sys.path:
        sys.path.append(str(folder))
    try:
        module = import_module(module_name)
    except ModuleNotFoundError as error:
        if not f"{module_name}.".startswith(f"{error.name}."):
            raise
        raise UsageError(
            f"{setting}: there is no file {path}, and no Python module {where} to take {name} from."
        ) from None
    if where.endswith(".py") and Path(module.__file__ or "").resolve().parent != folder:
        raise UsageError(f"{setting}: another module is already named {module_name}. Rename {where}.")
    if not callable(getattr(module, name, None)):
        raise UsageError(f"{setting}: {where} has no function or class {name}.{did_you_mean(name, dir(module))}")
    return getattr(module, name)


def source_of(code: Any) -> str:
    """The whole file that defines it, since it may call its neighbours."""
    return Path(inspect.getfile(code)).read_text(encoding="utf-8")

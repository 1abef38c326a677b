"""Removes fixed costs that would otherwise take a third of each tiny run. Every command still goes through Hydra."""

import pickle
from functools import cache

from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra._internal.config_repository import ConfigRepository
from hydra._internal.hydra import Hydra
from packaging.requirements import Requirement

from halotune.core import versions

_load, _merge = ConfigRepository.load_config, ConfigLoaderImpl._compose_config_from_defaults_list
_results = {}


def _remembered(repository, key, compute):
    """A fresh copy each time, since Hydra changes it. A test's own config files are always read again."""
    sources = tuple(source.full_path() for source in repository.get_sources())
    if any(source.startswith("file:") for source in sources):
        return compute()
    if (sources, key) not in _results:
        _results[sources, key] = pickle.dumps(compute())
    return pickle.loads(_results[sources, key])


def _load_once(self, config_path):
    return _remembered(self, config_path, lambda: _load(self, config_path))


def _merge_once(self, defaults, repo):
    key = tuple((default.config_path, default.package) for default in defaults)
    return _remembered(repo, key, lambda: _merge(self, defaults, repo))


def remove():
    Hydra.get_mode = lambda *_, **__: None  # It composes the whole command a second time, to look for hydra.mode.
    ConfigRepository.load_config = _load_once
    ConfigLoaderImpl._compose_config_from_defaults_list = _merge_once
    versions.Requirement = cache(Requirement)

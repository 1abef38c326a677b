"""Which versions are installed, and whether they are known not to work together."""

import tomllib
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, requires, version
from pathlib import Path

from packaging.requirements import Requirement

PACKAGES = (
    "halotune",
    "torch",
    "transformers",
    "peft",
    "accelerate",
    "datasets",
    "deepspeed",
    "bitsandbytes",
    "flash-attn",
)
# Reading a package's metadata is slow, and a sweep would do it for every run.
_version, _requires = cache(version), cache(requires)


def package_versions() -> dict[str, str]:
    versions = {}
    for package in PACKAGES:
        with suppress(PackageNotFoundError):
            versions[package] = _version(package)
    return versions


def known_conflicts() -> Iterator[str]:
    """A warning for each installed version that another of these packages' requirements rule out."""
    installed = package_versions()
    declared = {name: _requires(name) or [] for name in installed}
    project = Path(__file__).parents[2] / "pyproject.toml"
    if "halotune" not in declared and project.exists():  # A checkout that runs without being installed.
        declared["halotune"] = tomllib.loads(project.read_text(encoding="utf-8"))["project"]["dependencies"]
    for name, requirements in declared.items():
        for requirement in map(Requirement, requirements):
            have = installed.get(requirement.name)
            applies = not requirement.marker or requirement.marker.evaluate({"extra": ""})
            if have and applies and not requirement.specifier.contains(have, prereleases=True):
                yield (
                    f"{name} needs {requirement.name}{requirement.specifier}, but {have} is installed, so this run may "
                    "fail. environment.yaml lists versions that work together."
                )

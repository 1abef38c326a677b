"""The memory limits that a container or a scheduler such as SLURM sets. psutil does not see them."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

PROC = Path("/proc/self")
# For each cgroup version: the file that holds the limit, and memory.stat's keys for memory that cannot be reclaimed.
_NAMES = {
    "cgroup2": ("memory.max", ("anon", "shmem")),
    "cgroup": ("memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


@dataclass(frozen=True)
class Limit:
    total: int
    free: int
    """Shared by all processes under the limit."""


def memory_limits() -> list[Limit]:
    """The limits of this process's cgroup and of its ancestors, all of which apply."""
    limits = []
    for kind, folder in _cgroups():
        limit_file, unreclaimable = _NAMES[kind]
        with suppress(OSError, ValueError):  # It has no memory controller, or the limit is "max".
            total = int((folder / limit_file).read_text())
            stat = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            limits.append(Limit(total, max(0, total - sum(int(stat.get(name, 0)) for name in unreclaimable))))
    return limits


def _cgroups() -> Iterator[tuple[str, Path]]:
    try:
        memberships, mounts = ((PROC / name).read_text(errors="replace") for name in ("cgroup", "mountinfo"))
    except OSError:  # Only Linux has them.
        return
    own = {}
    for _, controllers, path in (line.split(":", 2) for line in memberships.splitlines()):
        if not controllers or "memory" in controllers.split(","):
            own["cgroup" if controllers else "cgroup2"] = Path(path)
    for fields in map(str.split, mounts.splitlines()):
        # A container mounts only its own part of the tree, whose top is `root`.
        root, mount_point, kind = fields[3], fields[4], fields[fields.index("-") + 1]
        if kind in own and own[kind].is_relative_to(root) and (kind == "cgroup2" or "memory" in fields[-1].split(",")):
            inside = own[kind].relative_to(root)
            yield from ((kind, mount_point / path) for path in (inside, *inside.parents))

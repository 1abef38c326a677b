"""A cgroup's memory limit, read from files laid out as Linux lays them out."""

from types import SimpleNamespace

import pytest
import torch

from halotune.runtime import cgroups
from halotune.runtime.devices import free_memory, total_memory

MACHINE = SimpleNamespace(total=1000, available=900)
V1_UNLIMITED = 9223372036854771712


def v2(limit, anon=0):
    return {"memory.max": f"{limit}\n", "memory.stat": f"anon {anon}\nfile 150\nshmem 10\n"}


def v1(limit, rss=0):
    stat = f"rss 1\ntotal_cache 150\ntotal_rss {rss}\ntotal_shmem 10\n"
    return {"memory.limit_in_bytes": f"{limit}\n", "memory.stat": stat}


V2, V1 = "cgroup2 cgroup2 rw", "cgroup cgroup rw,memory"
LAYOUTS = {
    "a SLURM job, v2": ("0::/job/step/task", "/", V2, {"job": v2(400, 100), "job/step/task": v2("max")}, (400, 290)),
    "a SLURM job, v1": (
        "5:cpu,cpuacct:/other\n4:memory:/job/step\n0::/",
        "/",
        V1,
        {".": v1(V1_UNLIMITED), "other": v1(20), "job": v1(400, 100), "job/step": v1(V1_UNLIMITED)},
        (400, 290),
    ),
    "a container, v2": ("0::/", "/", V2, {".": v2(300, 40)}, (300, 250)),
    "a container, v1": ("4:memory:/docker/abc", "/docker/abc", V1, {".": v1(300, 40)}, (300, 250)),
    "a parent that siblings fill": ("0::/a/b", "/", V2, {"a": v2(500, 440), "a/b": v2(200, 20)}, (200, 50)),
    "no limit": ("0::/a", "/", V2, {"a": v2("max")}, (1000, 900)),
}


@pytest.mark.parametrize(("membership", "root", "kind", "folders", "expected"), LAYOUTS.values(), ids=LAYOUTS)
def test_the_tightest_limit_counts(tmp_path, monkeypatch, membership, root, kind, folders, expected):
    (tmp_path / "cgroup").write_text(membership + "\n")
    (tmp_path / "mountinfo").write_text(
        f"22 1 8:1 / / rw - ext4 /dev/sda1 rw\n30 22 0:26 {root} {tmp_path / 'fs'} rw shared:4 - {kind}\n"
    )
    for folder, files in folders.items():
        (tmp_path / "fs" / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / "fs" / folder / name).write_text(text)
    monkeypatch.setattr(cgroups, "PROC", tmp_path)
    monkeypatch.setattr("psutil.virtual_memory", lambda: MACHINE)
    assert (total_memory(torch.device("cpu")), free_memory(torch.device("cpu"))) == expected

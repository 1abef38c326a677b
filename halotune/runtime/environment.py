"""Detects the launcher from environment variables, and refuses a launch where each process would train alone."""

import subprocess
from dataclasses import dataclass
from os import environ

import torch

from halotune.core.errors import UsageError
from halotune.settings import BackendSettings


@dataclass(frozen=True)
class Node:
    """This machine's part in a job whose processes halotune starts itself."""

    n_processes: int
    rank: int = 0
    count: int = 1


def processes_to_start(settings: BackendSettings) -> Node | None:
    """None if this process trains by itself or as one rank. In the second case, sets RANK, WORLD_SIZE and so on."""
    n_gpus = torch.cuda.device_count()
    wanted = settings.n_processes
    if wanted == "auto":
        wanted = 1 if settings.distributed == "single" or "ACCELERATE_MIXED_PRECISION" in environ else max(1, n_gpus)

    n_tasks = int(environ.get("SLURM_STEP_NUM_TASKS", 1))
    if "RANK" not in environ and n_tasks > 1:
        _set_slurm_rendezvous()
        n_nodes = int(environ["SLURM_STEP_NUM_NODES"])
        if n_tasks == n_nodes and wanted > 1:
            return _checked(Node(wanted, int(environ["SLURM_PROCID"]), n_nodes), n_gpus)
        environ.update(
            RANK=environ["SLURM_PROCID"],
            WORLD_SIZE=str(n_tasks),
            LOCAL_RANK=environ["SLURM_LOCALID"],
            LOCAL_WORLD_SIZE=str(-(-n_tasks // n_nodes)),
        )
    if "RANK" in environ:
        _check_launcher(settings)
        return None
    _check_no_ranks_are_missing(settings)
    return _checked(Node(wanted), n_gpus) if wanted > 1 else None


def _checked(node: Node, n_gpus: int) -> Node:
    if 0 < n_gpus < node.n_processes:
        raise UsageError(f"n_processes={node.n_processes}, but only {n_gpus} GPUs are visible. Leave n_processes out.")
    return node


def _set_slurm_rendezvous() -> None:
    if "MASTER_ADDR" not in environ:
        command = ["scontrol", "show", "hostnames", environ["SLURM_STEP_NODELIST"]]
        is_one_node = environ["SLURM_STEP_NUM_NODES"] == "1"
        environ["MASTER_ADDR"] = "127.0.0.1" if is_one_node else subprocess.check_output(command, text=True).split()[0]
    environ.setdefault(
        "MASTER_PORT", str(20000 + (7 * int(environ["SLURM_JOB_ID"]) + int(environ["SLURM_STEP_ID"])) % 10000)
    )


def _check_launcher(settings: BackendSettings) -> None:
    if missing := [name for name in ("WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT") if name not in environ]:
        raise UsageError(f"RANK is set, but {missing[0]} is not. Start the run with torchrun, or unset RANK.")
    counts = (environ["WORLD_SIZE"], environ.get("LOCAL_WORLD_SIZE"))
    if settings.n_processes != "auto" and str(settings.n_processes) not in counts:
        raise UsageError(
            f"n_processes={settings.n_processes}, but the launcher started {counts[0]}. Leave n_processes out."
        )


def _check_no_ranks_are_missing(settings: BackendSettings) -> None:
    if any(int(environ.get(name, 1)) > 1 for name in ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "WORLD_SIZE")):
        raise UsageError(
            "This looks like one of several processes, but RANK is not set, so each would train alone. "
            "Start the run with n_processes=N, torchrun, accelerate launch or srun."
        )
    if int(environ.get("SLURM_JOB_NUM_NODES", 1)) > 1 and settings.n_processes == "auto":
        raise UsageError(
            f"This job has {environ['SLURM_JOB_NUM_NODES']} nodes, but only this one would train. Start the run with "
            "srun, as scripts/slurm/multi_node.sbatch does, or set n_processes to use one node on purpose."
        )
    if "ACCELERATE_MIXED_PRECISION" in environ and "MASTER_ADDR" in environ and settings.n_processes == "auto":
        raise UsageError(
            "accelerate launch was asked for several processes but started only one, as it does without --multi_gpu, "
            "--use_fsdp or --use_deepspeed. Pass one of those, or run python train.py n_processes=N."
        )

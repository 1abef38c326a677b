"""Raises an error for a GPU that is present but unusable, where torch would silently fall back to the CPU."""

import os
import socket
import warnings
from pathlib import Path

import torch

from halotune.core.errors import UsageError, first_line

DEVICE_FILES = Path("/dev")


class UnusableGpu(UsageError):
    is_node_local = True


def check_gpus_are_available() -> None:
    """Allocates no GPU memory, so the supervisor may call it."""
    os.environ.pop("PYTORCH_NVML_BASED_CUDA_CHECK", None)  # With it, any GPU that is present counts as available.
    with warnings.catch_warnings(action="ignore"):  # Our error repeats the warning.
        if torch.cuda.is_available() or not _has_gpu():
            return
        try:
            torch.cuda.init()
        except (RuntimeError, AssertionError) as error:  # A build without CUDA raises AssertionError.
            raise _unusable(first_line(error)) from None
    raise _unusable("CUDA is not available")


def check_computes(device: torch.device) -> None:
    """A GPU counts as available even if torch has no kernels for it, or another program holds it."""
    if device.type == "cuda":
        try:
            torch.ones(1, device=device).item()
        except RuntimeError as error:
            raise _unusable(first_line(error)) from None


def _has_gpu() -> bool:
    """torch counts none if it was built without CUDA, or if the driver's kernel module and library do not match."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1", "NoDevFiles")
    files = (path for path in DEVICE_FILES.glob("nvidia[0-9]*") if os.access(path, os.R_OK))  # Others' are unreadable.
    return torch.cuda.device_count() > 0 or (not is_hidden and any(files))


def _unusable(cause: str) -> UnusableGpu:
    return UnusableGpu(
        f"{socket.gethostname()} has a GPU that torch {torch.__version__} cannot use: {cause}\n"
        "Check nvidia-smi, then update the driver or install a build of torch that suits the driver and the GPU. "
        "To use the CPU on purpose, put CUDA_VISIBLE_DEVICES= before the command."
    )

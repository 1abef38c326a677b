"""Where a step's time goes on the device."""

import re
from collections import defaultdict

from torch.autograd import DeviceType
from torch.profiler import profile

from scripts.timing.commands import row, table

# The first pattern that a kernel's name matches decides its kind.
KINDS = {
    "Attention": r"flash|attention|fmha",
    "Matrix products": r"gemm|nvjet|cublas|cutlass|aten::(add)?mm",
    "Optimizer and gradient norm": r"multi_tensor|adam",
    "Compiled elementwise operations": r"^triton_",
    "Copies and casts": r"copy|memcpy",
    "Other": "",
}
SHOWN = 12


def show_profile(profiler: profile, n_steps: int, seconds_a_step: float, on_gpu: bool) -> None:
    """`seconds_a_step` is from steps without the profiler, which slows the host."""
    times: dict[str, float] = defaultdict(float)
    for event in profiler.key_averages():
        if not on_gpu or (event.device_type == DeviceType.CUDA and not event.is_user_annotation):
            times[event.key] += (event.self_device_time_total if on_gpu else event.self_cpu_time_total) / 1e3 / n_steps
    kinds: dict[str, float] = defaultdict(float)
    for name, time in times.items():
        kinds[next(kind for kind, pattern in KINDS.items() if re.search(pattern, name, re.IGNORECASE))] += time
    whole = 1e3 * seconds_a_step
    table("Part of a step", "ms", "Share")
    for name, time in [*_longest_first(kinds), ("Idle", whole - sum(times.values())), *_longest_first(times)[:SHOWN]]:
        row(f"`{name[:90]}`" if name in times else name, f"{time:.1f}", f"{time / whole:.0%}")
    print()


def _longest_first(times: dict[str, float]) -> list[tuple[str, float]]:
    return sorted(times.items(), key=lambda item: -item[1])

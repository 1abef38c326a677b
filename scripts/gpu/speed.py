"""Speed, share of peak FLOP/s and memory, beside TRL where it is installed: a 1B model, and an 8B with LoRA."""

import argparse
import sys
import time
import traceback
from collections.abc import Callable
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch.profiler import profile

from halotune.commands.job import plan_job
from halotune.runs.settings import Settings
from halotune.runtime.devices import is_out_of_memory, without_cudnn_attention
from halotune.runtime.group import process_group
from halotune.runtime.world import World
from halotune.trainers.loss import Loss
from halotune.trainers.losses.binary import KTO
from halotune.trainers.losses.imitation import SFT
from halotune.trainers.losses.paired import DPO
from scripts.gpu.profiling import show_profile
from scripts.gpu.synthetic import settings_for, write_pairs
from scripts.gpu.timed_runs import WARM_UP_STEPS, Timed, time_halotune, time_trl
from scripts.timing.commands import row, table
from scripts.timing.flops import needed_flops, peak_flops

PROFILED_STEPS = 2


class Case(NamedTuple):
    model: str
    loss: Loss
    n_steps: int
    trl_microbatches: tuple[int, ...] = ()
    """TRL is timed with each, and its best counts."""
    length: int | None = None
    """Of every row, with one pair a step. None: HH's lengths, and 32 examples a step."""


CASES = {
    "1B-sft": Case("1B", SFT(), 12, (32,)),
    "1B-dpo": Case("1B", DPO(), 12, (16,)),
    "1B-kto": Case("1B", KTO(), 12, (32,)),
    "8B-sft": Case("8B", SFT(), 6, (8,)),
    "8B-dpo": Case("8B", DPO(), 6, (4,)),
    "8B-kto": Case("8B", KTO(), 6, (8,)),
    "8B-long": Case("8B", DPO(), 1, length=16_000),
}


def main(options: argparse.Namespace, world: World) -> bool:
    peak, origin = peak_flops(world.device, torch.float32 if options.tiny else torch.bfloat16)
    print(f"\nPeak: {peak / 1e12:.2f} TFLOP/s, {origin}. The 1B is trained in full, and the 8B with LoRA.\n")
    cases = {name: _shrunk(CASES[name]) if options.tiny else CASES[name] for name in options.cases}
    ours = _each(cases, lambda name, case: _time_ours(name, case, options, world))
    # TRL comes last, because its kernels patch transformers for good.
    compared = {name: case for name, case in cases.items() if options.trl and case.trl_microbatches}
    theirs = _each(compared, lambda name, case: _best_of_trl(name, case, options, world.device))

    table("Case", "Step, ms", "Reference, ms", "Share of peak", "GB", "TRL's step, ms", "TRL's GB", "Speed-up")
    for name, (timed, flops) in ours.items():
        times = f"{1e3 * timed.seconds:.0f}", f"{1e3 * timed.reference_seconds:.0f}"
        beside = ["", "", ""]
        if peer := theirs.get(name):
            speed_up = peer.seconds / (timed.seconds + timed.reference_seconds)
            beside = [f"{1e3 * peer.seconds:.0f}", f"{peer.peak_bytes / 1e9:.1f}", f"{speed_up:.2f}x"]
        row(name, *times, f"{flops / timed.seconds / peak:.1%}", f"{timed.peak_bytes / 1e9:.1f}", *beside)
    return len(ours) == len(cases) and len(theirs) == len(compared)


def _each[T](cases: dict[str, Case], measure: Callable[[str, Case], T]) -> dict[str, T]:
    """Carries on past a case that fails."""
    results = {}
    for name, case in cases.items():
        try:
            results[name] = measure(name, case)
        except Exception:
            traceback.print_exc()
    return results


def _shrunk(case: Case) -> Case:
    return case._replace(n_steps=1, trl_microbatches=(2,) * (not case.length), length=case.length and 1000)


def _time_ours(name: str, case: Case, options: argparse.Namespace, world: World) -> tuple[Timed, float]:
    """Also the arithmetic that a step needs."""
    settings, profiler, started = _settings(case, options), profile(), time.perf_counter()

    def profiling(n_done: int) -> bool:
        if name in options.profile and n_done in (0, PROFILED_STEPS):
            (profiler.stop if n_done else profiler.start)()
        return name in options.profile and n_done < PROFILED_STEPS

    timed = time_halotune(settings, world, case.n_steps, profiling)
    print(f"{name}: {1e3 * timed.seconds:.0f} ms a step, {1e3 * timed.reference_seconds:.0f} ms for the reference")
    print(f"{timed.peak_bytes / 1e9:.1f} GB, {time.perf_counter() - started:.0f} s with start-up\n")
    if name in options.profile:
        show_profile(profiler, PROFILED_STEPS, timed.seconds, world.device.type == "cuda")
        if options.traces:
            profiler.export_chrome_trace(str(options.traces / f"{name}.json.gz"))
    steps = range(WARM_UP_STEPS, WARM_UP_STEPS + case.n_steps)
    return timed, needed_flops(plan_job(settings, world.device), steps, with_reference=False) / case.n_steps


def _settings(case: Case, options: argparse.Namespace) -> Settings:
    batch_size = 1 if case.length else 4 if options.tiny else 32
    n_examples = (WARM_UP_STEPS + case.n_steps + PROFILED_STEPS) * batch_size
    data = write_pairs(options.scratch / "timed.jsonl", n_examples, case.length)
    model: dict[str, Any] = {"batch_size": batch_size, "use_peft": case.model == "8B", "max_length": 32768}
    precision = "fp32" if options.tiny else "bf16"
    folder = options.scratch / case.model
    return settings_for(
        case.loss, folder, data, "timed", model, n_examples=n_examples, shuffle=False, precision=precision
    )


def _best_of_trl(name: str, case: Case, options: argparse.Namespace, device: torch.device) -> Timed | None:
    results = []
    for microbatch in case.trl_microbatches:
        try:
            results.append(time_trl(_settings(case, options), device, case.n_steps, microbatch))
            outcome = f"{1e3 * results[-1].seconds:.0f} ms, {results[-1].peak_bytes / 1e9:.1f} GB"
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            outcome = "out of memory"
        print(f"{name}, TRL with {microbatch} examples a micro-batch: {outcome}\n", flush=True)
    return min(results, default=None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scratch", type=Path, help="holds the models that scripts.gpu.synthetic saved")
    parser.add_argument("--tiny", action="store_true")
    parser.add_argument("--cases", nargs="+", default=list(CASES), choices=CASES)
    parser.add_argument("--profile", nargs="*", default=["1B-dpo", "8B-dpo"], choices=CASES)
    parser.add_argument("--traces", type=Path, help="a folder for the profiles, in Chrome's format")
    parser.add_argument("--trl", action=argparse.BooleanOptionalAction, default=bool(find_spec("trl")))
    with process_group() as alone, without_cudnn_attention():
        has_passed = main(parser.parse_args(), alone)
    sys.exit(not has_passed)

"""Every back end, on all of this machine's GPUs, against one process. Start it with torchrun."""

import sys
from importlib.util import find_spec
from itertools import product
from pathlib import Path
from typing import Any

from halotune.core.console import log
from halotune.runtime.group import process_group
from halotune.runtime.hard_exit import hard_exit
from halotune.runtime.world import World
from halotune.trainers.losses.binary import KTO
from scripts.gpu.synthetic import SMALL, run_quietly, save_llama, settings_for, write_pairs

TOLERANCE = {"fp32": 1e-3, "bf16": 0.05}


def main(scratch: Path, world: World) -> bool:
    model, data = scratch / "small", scratch / "few.jsonl"
    if world.is_rank_zero:
        save_llama(model, SMALL, world.device)
        write_pairs(data, 6)
    world.wait()
    backends = ["ddp", "fsdp", *(["zero1", "zero2", "zero3"] if find_spec("deepspeed") else [])]
    log(f"\nBack ends on {world.size} x {world.device.type}, of those installed: {', '.join(backends)}\n")
    log("| Back end | Precision | LoRA | Largest error of loss and gradient norm | |\n" + "|---" * 5 + "|")

    def metrics(backend: Any, precision: Any, lora: bool, among: World) -> list[float]:
        options = {"batch_size": 4, "use_peft": lora, "tokens_per_microbatch": 300}
        name = f"{backend}-{precision}-{lora}"
        settings = settings_for(KTO(), model, data, name, options, distributed=backend, precision=precision, lr=1e-5)
        return [step[key] for step in run_quietly(settings, among)[0] for key in ("loss", "grad_norm")]

    passed = True
    for precision, lora in product(TOLERANCE, (False, True)):
        expected = world.gather(metrics("single", precision, lora, world.alone()) if world.is_rank_zero else None)[0]
        for backend in backends:
            error = max(
                abs(got / want - 1)
                for got, want in zip(metrics(backend, precision, lora, world), expected, strict=True)
            )
            is_fine = error < TOLERANCE[precision]
            passed &= is_fine
            log(f"| {backend} | {precision} | {lora} | {error:.1e} | {'ok' if is_fine else 'FAILED'} |")
    return passed


if __name__ == "__main__":
    with process_group() as everyone:
        all_passed = main(Path(sys.argv[1]), everyone)
    hard_exit(int(not all_passed))

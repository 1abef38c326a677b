"""Times halotune beside TRL on the same rows, each as a whole command: start-up, reference passes and saving included.

.venv/bin/python scripts/benchmark.py            # training
.venv/bin/python scripts/benchmark.py --waits    # everything else, at two sizes
"""

import argparse
import json
import os
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import torch

from halotune.commands.job import plan_job
from halotune.runs.validation import check_settings
from halotune.runtime.devices import DTYPES, fastest_precision
from halotune.storage.run_folder import RunFolder
from scripts.timing.commands import halotune, measure, row, script, table
from scripts.timing.flops import needed_flops, peak_flops
from scripts.timing.rows import WORKS, write_rows
from scripts.timing.waits import time_waits

ADAPTERS = {"none": "", "lora": "model.use_peft=true", "qlora": "model.use_peft=true model.quantization=4bit"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", default="hh_harmless", help="an item of datasets=[...] that holds pairs")
    parser.add_argument("--long-data", default="oasst", help="the same, for dpo-long")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--pairs", type=int, default=64)
    parser.add_argument("--skip", type=int, default=0, help="pairs to pass over first")
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--losses", nargs="+", default=list(WORKS), choices=WORKS, help="each with its kind of rows")
    parser.add_argument("--trl", nargs="*", default=["fastest", "defaults"], choices=["fastest", "defaults"])
    parser.add_argument("--precision", default="auto", choices=["auto", "fp32", "bf16"], help="for both trainers")
    parser.add_argument("--adapter", default="none", choices=ADAPTERS, help="of rank 16, on all linear layers")
    parser.add_argument("--prepare", action="store_true", help="only prepare the data")
    parser.add_argument("--waits", nargs="*", metavar="WORD", help="time the other features, or those with these words")
    options = parser.parse_args()
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    options.precision = fastest_precision(device) if options.precision == "auto" else options.precision

    with TemporaryDirectory() as scratch:
        os.environ["HALOTUNE_CACHE"] = scratch  # So that tokenising is timed too.
        if options.waits is not None:
            time_waits(options, Path(scratch))
            return
        peak, origin = peak_flops(device, DTYPES[options.precision])
        print(f"Both train in {options.precision}. Matrix-multiply rate: {peak / 1e9:,.0f} GFLOP/s, {origin}\n")
        table("Rows", "Trainer", "Seconds", "Time against halotune", "Peak memory, GB", "Share of that rate")
        for work in options.losses:
            with TemporaryDirectory() as folder:
                compare(work, options, Path(folder), peak)


def compare(work: str, options: argparse.Namespace, folder: Path, peak: float) -> None:
    loss, data = work.partition("-")[0], options.long_data if work == "dpo-long" else options.data
    rows = write_rows(folder / "rows.jsonl", work, data, options.skip, options.pairs)
    settings = f"loss={loss} test_fraction=0 model.batch_size={options.batch_size} precision={options.precision}"
    settings += f" datasets=[{rows}] cache_dir={folder} exp_name=run model.name_or_path={options.model} n_processes=1"
    command = halotune(f"{settings} {ADAPTERS[options.adapter]}" + " mode=check" * options.prepare)
    ours, share = measure(command), ""
    if not options.prepare:
        job = plan_job(check_settings(RunFolder(folder / "run").config()), torch.device("cpu"))
        share = f"{needed_flops(job) / ours.seconds / peak:.0%}"
    results = {"halotune": ours} | ({"halotune, again": measure(command)} if options.prepare else {})
    for tuning in options.trl:
        names = ("batch_size", "model", "precision", "adapter", "prepare")
        task = {"loss": loss, "tuning": tuning, "rows": str(rows), "folder": str(folder / tuning)}
        task |= {name: getattr(options, name) for name in names}
        results[f"TRL, {tuning}"] = measure(script("with_trl.py", json.dumps(task)))
    for trainer, (seconds, memory) in results.items():
        ratio = f"{seconds / ours.seconds:.2f}x"
        row(WORKS[work], trainer, f"{seconds:.0f}", ratio, f"{memory / 1e9:.1f}", share * (trainer == "halotune"))


if __name__ == "__main__":
    main()

"""Everything else that users wait for, each as a whole command at a small size and at ten times that."""

import argparse
import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import transformers

from halotune.core.atomic import write_lines
from scripts.timing.commands import ROOT, Measured, halotune, measure, row, script, table
from scripts.timing.rows import write_rows

CLASSIFIER = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
NEW_TOKENS = 48


@dataclass(frozen=True)
class Waits:
    options: argparse.Namespace
    scratch: Path

    def all(self) -> dict[str, tuple[str, int, Callable[[int], Measured]]]:
        """Each one's unit, its small size, and what measures it."""
        losses = sorted(path.stem for path in (ROOT / "config/loss").glob("*.yaml"))
        ways = {f"`loss={loss}`": f"loss={loss}" for loss in losses}
        ways |= {
            "DPO with LoReFT": "model.use_peft=true model.peft.type=loreft",
            "DPO, `padded`": "model.attention=padded",
        }
        ways |= {
            f"DPO, two processes, `{name}`": f"n_processes=2 distributed={name}"
            for name in ("ddp", "fsdp", "zero1", "zero2", "zero3")
        }
        sampling = {
            f"{title}, {count} a prompt": ("replies", 8 * count, partial(how, count))
            for count in (1, 4)
            for title, how in (("`mode=sample`", self.sample), ("A plain `generate()` loop", self.generate))
        }
        return {
            "Start-up, until the first pass": ("pairs", 1500, lambda size: self.run(size, "loss=dpo", "Running on")),
            "`mode=check`": ("pairs", 1500, lambda size: self.run(size, "loss=dpo mode=check")),
            "`mode=eval`, with a reference": ("pairs", 8, self.evaluate),
            **sampling,
            "`mode=label`, with DistilBERT": ("samples", 100, self.label),
            "`mode=report`": ("steps", 10_000, self.report),
            "A step, a checkpoint and `FINAL/`": ("layers", 3, partial(self.store, "", None)),
            "Resuming from that checkpoint": ("layers", 3, partial(self.store, "", "mode=train")),
            "`mode=export`": ("layers", 3, partial(self.store, "", "mode=export")),
            "`mode=export`, merging LoRA": ("layers", 3, partial(self.store, "model.use_peft=true", "mode=export")),
            **{title: ("pairs", 2, partial(self.train, settings)) for title, settings in ways.items()},
        }

    def rows(self, size: int, work: str = "dpo") -> Path:
        return write_rows(self.scratch / "rows.jsonl", work, self.options.data, self.options.skip, size)

    def run(self, size: int, settings: str, until: str | None = None, work: str = "dpo") -> Measured:
        usual = f"model.name_or_path={self.options.model} precision={self.options.precision} test_fraction=0"
        usual += f" datasets=[{self.rows(size, work)}] cache_dir={self.scratch}/runs exp_name=run"
        return measure(halotune(f"{usual} {settings}"), until)

    def train(self, settings: str, size: int) -> Measured:
        return self.run(size, f"{'loss=dpo' * ('loss=' not in settings)} {settings} model.batch_size=8")

    def evaluate(self, size: int) -> Measured:
        data = f"test_datasets=[{self.scratch}/rows.jsonl]"
        return self.run(size, f"mode=eval model.reference={self.options.model} {data} report_replies=0")

    def sample(self, n_samples: int, size: int) -> Measured:
        return self.run(size // n_samples, f"mode=sample n_samples={n_samples} max_new_tokens={NEW_TOKENS}")

    def generate(self, n_samples: int, size: int) -> Measured:
        arguments = (self.options.model, self.rows(size // n_samples), n_samples, NEW_TOKENS)
        return measure(script("with_generate.py", *map(str, arguments)))

    def label(self, size: int) -> Measured:
        return self.run(size, f"mode=label labeler.reward_model={CLASSIFIER}", work="sft")

    def report(self, size: int) -> Measured:
        self.run(1, f"loss=kto model.name_or_path={self.model_of(1)}")
        path = self.scratch / "runs/run/metrics.jsonl"
        record = json.loads(path.read_text())
        write_lines(path, (record | {"step": step + 1} for step in range(size)))
        return measure(halotune(f"mode=report runs=[{path.parent}]"))

    def store(self, settings: str, then: str | None, size: int) -> Measured:
        """Times a run of one step; or `then`, on that run as if it had stopped just after its checkpoint."""
        settings += f" loss=sft save_every=1 model.name_or_path={self.model_of(size)}"
        first = self.run(1, settings)
        (self.scratch / "runs/run/summary.json").unlink()
        return self.run(1, f"{settings} {then}") if then else first

    def model_of(self, n_layers: int) -> Path:
        folder = self.scratch / f"layers{n_layers}"
        if not folder.exists():
            config = transformers.AutoConfig.from_pretrained(self.options.model, num_hidden_layers=n_layers)
            transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
            transformers.AutoTokenizer.from_pretrained(self.options.model).save_pretrained(folder)
        return folder


def time_waits(options: argparse.Namespace, scratch: Path) -> None:
    transformers.logging.disable_progress_bar()
    table("What", "Sizes", "Seconds", "Peak memory, GB")
    for title, (unit, small, timed) in Waits(options, scratch).all().items():
        if not options.waits or any(word in title for word in options.waits):
            results = []
            for size in (small, 10 * small):
                for stale in [scratch / "runs", *scratch.glob("tokens-*")]:
                    shutil.rmtree(stale, ignore_errors=True)
                results.append(timed(size))
            seconds = ", ".join(f"{result.seconds:.1f}" for result in results)
            row(
                title,
                f"{small:,}, {10 * small:,} {unit}",
                seconds,
                ", ".join(f"{one.peak_bytes / 1e9:.1f}" for one in results),
            )

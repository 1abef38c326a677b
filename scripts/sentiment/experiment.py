"""The DPO paper's sentiment experiment, at a small scale. The same command resumes it.

.venv/bin/python -m scripts.sentiment.experiment

distilgpt2 continues the openings of film reviews, a classifier labels the continuations, and each loss trains on those
labels. Every stage is a halotune command. The openings in train.txt and test.txt are model-written.
"""

import argparse
import json
import math
import shutil
from contextlib import redirect_stdout
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from halotune.cli import main as halotune
from halotune.report.charts import COLOURS, Line, chart

HERE = Path(__file__).parent
MODEL, FLUENCY_MODEL = "distilbert/distilgpt2", "openai-community/gpt2"
LABELER = "labeler.reward_model=distilbert/distilbert-base-uncased-finetuned-sst-2-english labeler.reads=reply"
SAMPLING = "mode=sample template=plain max_new_tokens=20 temperature=1 top_p=0.9"
POINTS_PER_RUN = 3

# Each run's feedback and settings. With a tenth of the desirable rows, it takes two epochs to make as many steps.
SCARCE = "loss=kto frac_unique_desirable=0.1 n_epochs=2"
RUNS = {
    "SFT": ("binary", "loss=sft"),
    "DPO": ("paired", "loss=dpo"),
    "KTO": ("binary", "loss=kto"),
    "KTO, 10% desirable": ("binary", SCARCE),
    "The same, weights of 1": ("binary", f"{SCARCE} loss.desirable_weight=1 loss.undesirable_weight=1"),
}


@dataclass(frozen=True)
class Experiment:
    folder: Path
    n_samples: int
    lr: float

    def run(self, name: str, settings: str, *paths: str) -> Path:
        with (self.folder / "log.txt").open("a", encoding="utf-8") as log, redirect_stdout(log):
            halotune([*settings.split(), *paths, f"cache_dir='{self.folder}'", f"exp_name={name}"])
        return self.folder / name

    def feedback(self) -> dict[str, Path]:
        settings = f"{SAMPLING} model.name_or_path={MODEL} n_samples={self.n_samples}"
        samples = self.run("samples", settings, _data(HERE / "train.txt"))
        binary = self.run("binary", f"mode=label {LABELER}", _data(samples / "samples.jsonl"))
        paired = self.run("paired", "mode=label feedback=paired", _data(binary / "scored.jsonl"))
        return {"binary": binary / "feedback.jsonl", "paired": paired / "feedback.jsonl"}

    def curve(self, name: str, settings: str, feedback: Path) -> list[dict[str, Any]]:
        """The held-out metrics of a run's checkpoints, and of its final model."""
        result = self.folder / f"{name}.json"
        if not result.exists():
            settings += f" model.name_or_path={MODEL} template=plain test_fraction=0 lr={self.lr} schedule=constant"
            self.run(f"{name}-check", f"{settings} mode=check", _data(feedback))
            n_examples = json.loads((self.folder / f"{name}-check/data_report.json").read_text())["train"]["examples"]
            every = math.ceil(n_examples * (2 if SCARCE in settings else 1) / POINTS_PER_RUN)
            run = self.run(name, f"{settings} save_every={every} keep_checkpoints={POINTS_PER_RUN}", _data(feedback))
            for path in sorted(run.glob("checkpoints/step-*"))[: POINTS_PER_RUN - 1]:
                self.run(name, f"mode=export checkpoint={int(path.name.removeprefix('step-'))}")
            models = [*sorted(run.glob("exports/*/FINAL")), run / "FINAL"]
            result.write_text(json.dumps([self.evaluate(f"{name}-{i}", str(model)) for i, model in enumerate(models)]))
            for subfolder in ("checkpoints", "exports"):
                shutil.rmtree(run / subfolder, ignore_errors=True)
        return json.loads(result.read_text())

    def evaluate(self, name: str, model: str) -> dict[str, Any]:
        paths = (f"model.name_or_path='{model}'", _data(HERE / "test.txt"))
        samples = self.run(f"{name}-samples", f"{SAMPLING} n_samples=8", *paths) / "samples.jsonl"
        labels = self.run(f"{name}-labels", f"mode=label {LABELER}", _data(samples))
        scores = [row["score"] for row in _rows(labels / "scored.jsonl")]
        rows = _rows(samples)
        # An empty continuation has no label, and counts as not positive.
        metrics = {"positive": sum(score >= 0.5 for score in scores) / len(rows), "reward": sum(scores) / len(rows)}
        return metrics | _kl_and_fluency(model, rows) | {"example": rows[0]["prompt"] + rows[0]["completion"]}


@torch.no_grad()
def _kl_and_fluency(model: str, rows: list[dict[str, Any]]) -> dict[str, float]:
    """The KL divergence from the starting model, summed over a continuation; GPT-2's perplexity; distinct words."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL, pad_token="<|endoftext|>")
    models = [AutoModelForCausalLM.from_pretrained(name, use_kernels=False) for name in (model, MODEL, FLUENCY_MODEL)]
    kl = nll = n_tokens = 0.0
    for start in range(0, len(rows), 8):
        batch = rows[start : start + 8]
        inputs = tokenizer([row["prompt"] + row["completion"] for row in batch], padding=True, return_tensors="pt")
        lengths = torch.tensor([[len(tokenizer(row["prompt"]).input_ids)] for row in batch])
        is_reply = (inputs.attention_mask.bool() & (torch.arange(inputs.input_ids.shape[1]) >= lengths))[:, 1:]
        policy, reference, gpt2 = (one(**inputs).logits[:, :-1][is_reply].log_softmax(-1) for one in models)
        kl += (policy.exp() * (policy - reference)).sum().item()
        nll -= gpt2.gather(1, inputs.input_ids[:, 1:][is_reply][:, None]).sum().item()
        n_tokens += is_reply.sum().item()
    words = [row["completion"].lower().split() for row in rows]
    distinct = fmean(len(set(some)) / len(some) for some in words if some)
    return {"kl": kl / len(rows), "perplexity": math.exp(nll / n_tokens), "distinct": distinct}


def _data(path: Path) -> str:
    return f"datasets=['{path}']"


def _rows(path: Path) -> list[dict[str, Any]]:
    return list(map(json.loads, path.read_bytes().splitlines()))


def _show(title: str, point: dict[str, Any]) -> None:
    cells = "{positive:.0%} | {kl:.1f} | {perplexity:.1f} | {distinct:.0%} | {example!r}".format(**point)
    print(f"| {title} | {cells} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("runs/sentiment"))
    parser.add_argument("--samples", type=int, default=16, help="continuations of each training opening")
    parser.add_argument("--lr", type=float, default=2e-5)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    experiment = Experiment(options.folder, options.samples, options.lr)

    feedback, start = experiment.feedback(), experiment.evaluate("start", MODEL)
    print("| Model | Positive | KL | GPT-2's perplexity | Distinct words | First continuation |\n" + "|---" * 6 + "|")
    _show("distilgpt2", start)
    lines = []
    for number, (title, (form, settings)) in enumerate(RUNS.items()):
        points = experiment.curve(f"run{number}", settings, feedback[form])
        _show(title, points[-1])
        lines.append(Line(title, [(point["kl"], point["reward"]) for point in (start, *points)], COLOURS[number], True))
    lines.pop()  # The last run's KL is so large that the other lines would be squeezed against the axis.
    plot = chart(
        "Reward: the classifier's mean probability of positive", lines, "KL from distilgpt2, nats a continuation"
    )
    (options.folder / "reward_against_kl.svg").write_text(plot, encoding="utf-8")
    print(f"\nPlot: {options.folder / 'reward_against_kl.svg'}")


if __name__ == "__main__":
    main()

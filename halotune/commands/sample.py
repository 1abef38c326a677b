"""mode=sample: generates replies to a dataset's prompts."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import date
from functools import partial
from itertools import product
from pathlib import Path

from halotune.core.atomic import write_lines, write_text
from halotune.core.console import log, printable
from halotune.core.errors import UsageError
from halotune.dataloaders.prompts import Prompt, read_prompts
from halotune.dataloaders.sources import open_splits
from halotune.inference.local import LocalSampler, reply_id
from halotune.inference.remote import generate_on_server
from halotune.models.preprocessor import Preprocessor
from halotune.runs.history import history_of
from halotune.runs.identity import digest, sampling_identity
from halotune.runs.lifecycle import Run, Summary
from halotune.runs.resolve import other_start_date, resolved
from halotune.runs.settings import Settings
from halotune.runtime.world import World
from halotune.storage.journal import Journal
from halotune.trainers.engine.loading import load_backend, with_backend

SAMPLES = "samples.jsonl"
PREVIEW_CHARACTERS = 300

Generate = Callable[[Path, Callable[[], bool]], Journal | None]


def sample(settings: Settings, world: World, arguments: Sequence[str] = ()) -> None:
    """This is a collective: call it on every rank."""
    dropped: Counter[str] = Counter()
    splits, history = open_splits(settings, bare_prompts=True), history_of(settings)
    prompts = read_prompts(splits, settings, settings.n_examples, dropped, history)
    notes = [f"{len(prompts):,} distinct", *(f"{count:,} rows dropped for {why}" for why, count in dropped.items())]
    log(f"Prompts: {', '.join(notes)}")
    generate: Generate = partial(generate_on_server, settings, prompts)
    if not settings.server.url:
        run, generate = _local_run(settings, prompts, world, date.today())
    elif settings.template in ("auto", "chat"):
        run = Run.named(settings, str(settings.server.model), sampling_identity(settings, prompts))
    else:
        raise UsageError("Leave template out: a server applies its model's own. A run's FINAL/ has the run's template.")

    def work(should_stop: Callable[[], bool]) -> Summary:
        journal = generate(run.folder.path / SAMPLES, should_stop)
        return _sort_samples(journal, len(prompts), settings.n_samples) | {"dropped": dict(dropped)} if journal else {}

    summary = run.execute(work, world, arguments)
    if world.is_rank_zero:
        _print_summary(run, summary)


def _local_run(given: Settings, prompts: list[Prompt], world: World, today: date) -> tuple[Run, Generate]:
    preprocessor = Preprocessor.of(given, today)
    source = preprocessor.source
    settings = with_backend(resolved(given, preprocessor, world.device), source, world)
    identity = sampling_identity(settings, prompts) | {
        "precision": settings.precision,
        "model.quantization": settings.model.quantization,
        "model.max_length": settings.model.max_length,
        "model.max_prompt_length": settings.model.max_prompt_length,
        "the model's weights": source.fingerprint(),
        "the template": digest(preprocessor.encoder.template.source),
        "the tokenizer": digest(source.tokenizer.get_vocab()),
    }
    run = Run.named(settings, preprocessor.name, identity)
    if day := other_start_date(settings, preprocessor, run.folder):
        return _local_run(given, prompts, world, day)
    log(f"Model: {source.adapter or source.base}")
    sampler = LocalSampler(settings, preprocessor, prompts)
    if count := sampler.n_truncated:
        log(f"{count:,} prompts are truncated, to fit a reply within model.max_length={settings.model.max_length}.")
    return run, lambda path, stop: sampler.generate(load_backend(source, settings, world), path, stop)


def _sort_samples(journal: Journal, n_prompts: int, n_samples: int) -> Summary:
    """Rewrites the file in the order of the prompts, without the refused replies."""
    entries = partial(journal.entries, list(map(reply_id, product(range(n_prompts), range(n_samples)))))
    cut_off = [entry["cut_off"] for entry in entries() if "refusal" not in entry]
    if not cut_off:
        journal.path.unlink()
        raise UsageError("The server replied to no prompt, for the reasons above. Check the server.* settings.")
    write_lines(journal.path, (entry for entry in entries() if "refusal" not in entry))
    n_refused = len(journal) - len(cut_off)
    return {"prompts": n_prompts, "samples": len(cut_off), "cut_off": sum(cut_off), "refused": n_refused}


def _print_summary(run: Run, summary: Summary) -> None:
    path = run.folder.path / SAMPLES
    with path.open("rb") as file:
        first = json.loads(file.readline())
    question, reply = _last_message(first["prompt"])[-PREVIEW_CHARACTERS:], first["completion"][:PREVIEW_CHARACTERS]
    log(printable(f"\nFirst prompt: {question}\nIts reply: {reply}\n"))
    if summary["cut_off"]:
        log(f"{summary['cut_off']:,} replies did not end within max_new_tokens={run.settings.max_new_tokens}.")
    if summary["refused"]:
        log(f"{summary['refused']:,} replies are missing, because the server refused or withheld them.")
    log(f"{summary['samples']:,} samples: {path}")
    if run.settings.alpaca_eval:
        log(f"For AlpacaEval: {_write_alpaca_eval(path, str(run.settings.exp_name))}")


def _last_message(prompt: str | list[dict[str, str]]) -> str:
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]


def _write_alpaca_eval(samples: Path, generator: str) -> Path:
    with samples.open("rb") as file:
        rows = [
            {"instruction": _last_message(entry["prompt"]), "output": entry["completion"], "generator": generator}
            for entry in map(json.loads, file)
        ]
    path = samples.with_name("alpaca_eval.json")
    write_text(path, json.dumps(rows, indent=2) + "\n")
    return path

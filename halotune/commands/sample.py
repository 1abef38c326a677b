"""mode=sample: replies to a dataset's prompts."""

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
from halotune.inference.local import LocalSampler, id_of
from halotune.inference.remote import remote_replies
from halotune.models.preprocessor import Preprocessor
from halotune.runs.history import history_of
from halotune.runs.identity import digest, sampling_identity
from halotune.runs.lifecycle import Run, Summary
from halotune.runs.resolve import other_start_date, resolved
from halotune.runs.settings import Settings
from halotune.runtime.signals import Stopped
from halotune.runtime.world import World
from halotune.storage.journal import Journal
from halotune.trainers.engine.loading import load_for_generating, with_backend

SAMPLES = "samples.jsonl"
CHARACTERS_SHOWN = 300

Fill = Callable[[Path, Callable[[], bool]], Journal | None]


def sample(settings: Settings, world: World, arguments: Sequence[str] = ()) -> None:
    """Every process must enter."""
    dropped: Counter[str] = Counter()
    splits, history = open_splits(settings, bare_prompts=True), history_of(settings)
    prompts = read_prompts(splits, settings, settings.n_examples, dropped, history)
    notes = [f"{len(prompts):,} distinct", *(f"{count:,} rows dropped for {why}" for why, count in dropped.items())]
    log(f"Prompts: {', '.join(notes)}")
    run, fill = (
        _on_a_server(settings, prompts) if settings.server.url else _here(settings, prompts, world, date.today())
    )

    def work(should_stop: Callable[[], bool]) -> Summary:
        journal = fill(run.folder.path / SAMPLES, should_stop)
        if world.any(journal is not None and len(journal) < len(prompts) * settings.n_samples):
            raise Stopped(f"Stopped. The replies so far are in {run.folder.path / SAMPLES}; the same command resumes.")
        return _put_in_order(journal, len(prompts), settings.n_samples) | {"dropped": dict(dropped)} if journal else {}

    summary = run.execute(work, world, arguments)
    if world.is_first:
        _conclude(run, summary)


def _here(given: Settings, prompts: list[Prompt], world: World, today: date) -> tuple[Run, Fill]:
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
        return _here(given, prompts, world, day)
    log(f"Model: {source.adapter or source.base}")
    sampler = LocalSampler(settings, preprocessor, prompts)
    if n_cut := sum(was_cut for _, was_cut in sampler.fitted):
        log(f"{n_cut:,} prompts are cut, to leave room for a reply in model.max_length={settings.model.max_length}.")

    def fill(path: Path, should_stop: Callable[[], bool]) -> Journal | None:
        return sampler.fill(load_for_generating(source, settings, world), path, should_stop)

    return run, fill


def _on_a_server(settings: Settings, prompts: list[Prompt]) -> tuple[Run, Fill]:
    if settings.template not in ("auto", "chat"):
        raise UsageError(
            "A server applies its model's own template. Leave template out; a run's FINAL/ holds the run's."
        )

    def fill(path: Path, should_stop: Callable[[], bool]) -> Journal:
        journal = Journal(path)
        journal.add(remote_replies(settings, prompts, set(journal), should_stop))
        return journal

    return Run.named(settings, str(settings.server.model), sampling_identity(settings, prompts)), fill


def _put_in_order(journal: Journal, n_prompts: int, n_samples: int) -> Summary:
    entries = partial(journal.entries, list(map(id_of, product(range(n_prompts), range(n_samples)))))
    counts = Counter("refused" if "refusal" in entry else "cut" if entry["cut_off"] else "whole" for entry in entries())
    if counts["refused"] == len(journal):
        journal.path.unlink()
        raise UsageError("The server replied to no prompt, for the reasons above. Check the server.* settings.")
    write_lines(journal.path, (entry for entry in entries() if "refusal" not in entry))
    return {
        "prompts": n_prompts,
        "samples": counts["cut"] + counts["whole"],
        "cut_off": counts["cut"],
        "refused": counts["refused"],
    }


def _conclude(run: Run, summary: Summary) -> None:
    path = run.folder.path / SAMPLES
    with path.open("rb") as file:
        first = json.loads(file.readline())
    question, reply = _question(first["prompt"])[-CHARACTERS_SHOWN:], first["completion"][:CHARACTERS_SHOWN]
    log(printable(f"\nFirst prompt: {question}\nIts reply: {reply}\n"))
    if summary["cut_off"]:
        log(f"{summary['cut_off']:,} replies did not end within max_new_tokens={run.settings.max_new_tokens}.")
    if summary["refused"]:
        log(f"{summary['refused']:,} replies are missing, because the server refused or withheld them.")
    log(f"{summary['samples']:,} samples: {path}")
    if run.settings.alpaca_eval:
        log(f"For AlpacaEval: {_write_alpaca_eval(path, str(run.settings.exp_name))}")


def _question(prompt: str | list[dict[str, str]]) -> str:
    return prompt if isinstance(prompt, str) else prompt[-1]["content"]


def _write_alpaca_eval(samples: Path, generator: str) -> Path:
    with samples.open("rb") as file:
        rows = [
            {"instruction": _question(entry["prompt"]), "output": entry["completion"], "generator": generator}
            for entry in map(json.loads, file)
        ]
    path = samples.with_name("alpaca_eval.json")
    write_text(path, json.dumps(rows, indent=2) + "\n")
    return path

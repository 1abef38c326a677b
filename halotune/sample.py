"""mode=sample: replies to a dataset's prompts."""

import json
from collections import Counter
from collections.abc import Callable, Sequence
from datetime import date
from functools import partial
from itertools import product
from pathlib import Path

from halotune.console import printable, say
from halotune.dataloaders.prompts import Prompt, read_prompts
from halotune.dataloaders.sources import open_splits
from halotune.drafts import write_lines, write_text
from halotune.errand import Errand, Summary
from halotune.errors import UsageError
from halotune.history import history_of
from halotune.identity import digest, sampling_identity
from halotune.loading import load_for_generating, with_backend
from halotune.prompting import Prompting
from halotune.replies.journal import Journal
from halotune.replies.local import LocalSampler, id_of
from halotune.replies.remote import remote_replies
from halotune.settings import Settings
from halotune.trainers.signals import Stopped
from halotune.trainers.world import World

SAMPLES = "samples.jsonl"
CHARACTERS_SHOWN = 300

Fill = Callable[[Path, Callable[[], bool]], Journal | None]


def sample(settings: Settings, world: World, arguments: Sequence[str] = ()) -> None:
    """Every process must enter."""
    dropped: Counter[str] = Counter()
    splits, history = open_splits(settings, bare_prompts=True), history_of(settings)
    prompts = read_prompts(splits, settings, settings.n_examples, dropped, history)
    notes = [f"{len(prompts):,} distinct", *(f"{count:,} rows dropped for {why}" for why, count in dropped.items())]
    say(f"Prompts: {', '.join(notes)}")
    errand, fill = (
        _on_a_server(settings, prompts) if settings.server.url else _here(settings, prompts, world, date.today())
    )

    def work(should_stop: Callable[[], bool]) -> Summary:
        journal = fill(errand.folder.path / SAMPLES, should_stop)
        if world.any(journal is not None and len(journal) < len(prompts) * settings.n_samples):
            raise Stopped(
                f"Stopped. The replies so far are in {errand.folder.path / SAMPLES}; the same command resumes."
            )
        return _put_in_order(journal, len(prompts), settings.n_samples) | {"dropped": dict(dropped)} if journal else {}

    summary = errand.run(work, world, arguments)
    if world.is_first:
        _conclude(errand, summary)


def _here(given: Settings, prompts: list[Prompt], world: World, today: date) -> tuple[Errand, Fill]:
    prompting = Prompting.of(given, today)
    source = prompting.source
    settings = with_backend(prompting.resolved(given, world.device), source, world)
    identity = sampling_identity(settings, prompts) | {
        "precision": settings.precision,
        "model.quantization": settings.model.quantization,
        "model.max_length": settings.model.max_length,
        "model.max_prompt_length": settings.model.max_prompt_length,
        "the model's weights": source.fingerprint(),
        "the template": digest(prompting.encoder.template.source),
        "the tokenizer": digest(source.tokenizer.get_vocab()),
    }
    errand = Errand(settings, prompting.name, identity)
    if day := prompting.other_first_day(errand.folder, settings):
        return _here(given, prompts, world, day)
    say(f"Model: {source.adapter or source.base}")
    sampler = LocalSampler(settings, prompting, prompts)
    if n_cut := sum(was_cut for _, was_cut in sampler.fitted):
        say(f"{n_cut:,} prompts are cut, to leave room for a reply in model.max_length={settings.model.max_length}.")

    def fill(path: Path, should_stop: Callable[[], bool]) -> Journal | None:
        return sampler.fill(load_for_generating(source, settings, world), path, should_stop)

    return errand, fill


def _on_a_server(settings: Settings, prompts: list[Prompt]) -> tuple[Errand, Fill]:
    if settings.template not in ("auto", "chat"):
        raise UsageError(
            "A server applies its model's own template. Leave template out; a run's FINAL/ holds the run's."
        )

    def fill(path: Path, should_stop: Callable[[], bool]) -> Journal:
        journal = Journal(path)
        journal.add(remote_replies(settings, prompts, set(journal), should_stop))
        return journal

    return Errand(settings, str(settings.server.model), sampling_identity(settings, prompts)), fill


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


def _conclude(errand: Errand, summary: Summary) -> None:
    path = errand.folder.path / SAMPLES
    with path.open("rb") as file:
        first = json.loads(file.readline())
    question, reply = _question(first["prompt"])[-CHARACTERS_SHOWN:], first["completion"][:CHARACTERS_SHOWN]
    say(printable(f"\nFirst prompt: {question}\nIts reply: {reply}\n"))
    if summary["cut_off"]:
        say(f"{summary['cut_off']:,} replies did not end within max_new_tokens={errand.settings.max_new_tokens}.")
    if summary["refused"]:
        say(f"{summary['refused']:,} replies are missing, because the server refused or withheld them.")
    say(f"{summary['samples']:,} samples: {path}")
    if errand.settings.alpaca_eval:
        say(f"For AlpacaEval: {_write_alpaca_eval(path, str(errand.settings.exp_name))}")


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

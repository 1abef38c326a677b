"""mode=label: turns samples into feedback that training reads."""

import shutil
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import fmean

from halotune.core.atomic import write_lines
from halotune.core.console import log, printable
from halotune.core.errors import TrainingError, UsageError
from halotune.dataloaders.example import Example
from halotune.dataloaders.prompts import Prompt, examples_in
from halotune.dataloaders.sources import open_splits
from halotune.labelers import feedback
from halotune.labelers.choice import choose_labeler
from halotune.labelers.labeler import Labeler, Sample
from halotune.runs.identity import digest
from halotune.runs.lifecycle import Run, Summary
from halotune.runs.settings import Settings
from halotune.runtime.world import World
from halotune.settings import LABELERS
from halotune.storage.journal import Journal
from halotune.storage.run_folder import RunFolder

VERDICTS = "verdicts.jsonl"


def label(settings: Settings, world: World, arguments: Sequence[str] = ()) -> None:
    form = feedback.FORMS[settings.loss.feedback] if settings.feedback == "auto" else settings.feedback
    labeler, threshold = choose_labeler(settings, world.device), settings.labels.threshold
    if threshold is not None and form != "binary":
        raise UsageError(f"labels.threshold is for binary feedback, not {form}. Leave it out.")
    dropped: Counter[str] = Counter()
    splits = open_splits(
        replace(settings, labels=replace(settings.labels, threshold=None)), keeps_unrated=bool(labeler)
    )
    samples = [
        sample for place, example in examples_in(splits, settings, dropped) for sample in _samples(place, example)
    ][: settings.n_examples]
    _check(samples, form, labeler, dropped)
    identity = {
        "feedback": form,
        "labels.threshold": threshold,
        "the samples": digest([(one.key, one.cut_off, None if labeler else one.score) for one in samples]),
        "the labeler": labeler and digest(labeler.identity()),
    }
    run = Run.named(settings, form, identity)
    folder = run.folder.path

    def work(should_stop: Callable[[], bool]) -> Summary:
        if labeler and not (settings.overwrite or settings.labeler.function):
            _take_over_verdicts(run)
        scored = _scored(samples, labeler, folder, should_stop)
        write_lines(folder / "scored.jsonl", feedback.scored_rows(scored))
        counts = {"samples": len(samples), "unreadable": len(samples) - len(scored), "dropped": dict(dropped)}
        chosen = labeler.natural_threshold if threshold is None and labeler else threshold
        return (
            counts | {"mean_score": fmean(score for _, score in scored)} | _write_feedback(scored, form, chosen, folder)
        )

    _conclude(run.execute(work, world, arguments), folder)


def _samples(place: str, example: Example) -> Iterator[Sample]:
    """Of a conversation, the last turn is what is judged."""
    for reply in example.replies:
        *earlier, last = reply.turns
        if last.get("tool_calls"):
            raise UsageError(f"{place}: the reply is a tool call, and only text can be labelled.")
        prompt = Prompt.of(place, replace(example, prompt=(*example.prompt, *earlier)))
        yield Sample(prompt, last["content"], reply.cut_off, reply.score)


def _check(samples: list[Sample], form: str, labeler: Labeler | None, dropped: Counter[str]) -> None:
    """Before anything is paid for."""
    if not samples:
        reasons = ", ".join(f"{count} for {reason}" for reason, count in dropped.items())
        raise UsageError(f"datasets: nothing is left to label. Rows dropped: {reasons or 'none'}.")
    if not labeler and any(sample.score is None for sample in samples):
        raise UsageError(f"mode=label needs something to score the replies: {LABELERS}.")
    if form == "paired" and len({sample.key for sample in samples}) == len({sample.prompt.key for sample in samples}):
        raise UsageError(
            "Pairs need two different replies to a prompt, and no prompt has that. Sample with n_samples=2."
        )


def _take_over_verdicts(run: Run) -> None:
    """From a run beside this one that differs only in what it made of them."""
    ours = run.folder.path / VERDICTS
    for theirs in () if ours.exists() else sorted(run.folder.path.parent.glob(f"*/{VERDICTS}")):
        identity = RunFolder(theirs.parent).record().get("identity", {})
        if identity != run.identity and all(
            identity.get(key) == run.identity[key] for key in ("the samples", "the labeler")
        ):
            log(
                f"These samples were scored for {theirs.parent}, and those verdicts are used. overwrite=true asks anew."
            )
            shutil.copyfile(theirs, ours)
            return


def _scored(
    samples: list[Sample], labeler: Labeler | None, folder: Path, should_stop: Callable[[], bool]
) -> feedback.Scored:
    scores = [sample.score for sample in samples]
    if labeler:
        journal = Journal(folder / VERDICTS)
        scores = labeler.scores(samples, journal, should_stop)
        if all(score is None for score in scores):
            said = printable(f"{journal[samples[0].key].get('said')!r:.200}")
            raise TrainingError(
                f"Not one verdict could be read. The first was {said}, and {journal.path} has them all."
            )
    return [(sample, score) for sample, score in zip(samples, scores, strict=True) if score is not None]


def _write_feedback(scored: feedback.Scored, form: str, threshold: float | None, folder: Path) -> Summary:
    facts: Summary = {"feedback": form, "rows": len(scored)}
    rows = feedback.scored_rows(scored)
    threshold = feedback.default_threshold(scored) if threshold is None else threshold
    if form == "binary" and threshold is not None:
        rows = feedback.binary_rows(scored, threshold)
        facts |= {"threshold": threshold, "desirable": sum(score >= threshold for _, score in scored)}
    elif form == "paired":
        rows, facts["rows"] = feedback.paired_rows(scored), sum(1 for _ in feedback.paired_rows(scored))
    if not facts["rows"] or (form == "binary" and threshold is None):
        raise TrainingError(
            f"The scores do not tell the replies apart, so there is no {form} feedback. They are in "
            f"{folder / 'scored.jsonl'}. Sample more replies, or use a finer labeler."
        )
    write_lines(folder / "feedback.jsonl", rows)
    return facts


def _conclude(summary: Summary, folder: Path) -> None:
    for reason, count in summary["dropped"].items():
        log(f"{count:,} rows were dropped for {reason}.")
    log(f"{summary['samples']:,} samples, with a mean score of {summary['mean_score']:.4g}.")
    if summary["unreadable"]:
        log(f"{summary['unreadable']:,} verdicts could not be read, and are left out. See {folder / VERDICTS}.")
    if "threshold" in summary:
        log(f"{summary['desirable']:,} are desirable, with a score of {summary['threshold']:.4g} or more.")
        if summary["desirable"] in (0, summary["rows"]):
            log("So there is only one class, from which little can be learned. Try another labels.threshold.")
    log(f"{summary['rows']:,} rows of {summary['feedback']} feedback: {folder / 'feedback.jsonl'}")

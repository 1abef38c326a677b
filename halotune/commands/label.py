"""mode=label: scores samples, and writes them as training data."""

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
from halotune.dataloaders.prompts import Prompt, iter_examples
from halotune.dataloaders.sources import open_splits
from halotune.labelers.choice import choose_labeler
from halotune.labelers.feedback import Scored, default_threshold, paired_rows, scored_rows
from halotune.labelers.labeler import Labeler, Sample
from halotune.runs.identity import digest
from halotune.runs.lifecycle import Run, Summary
from halotune.runs.settings import Settings
from halotune.runtime.world import World
from halotune.settings import LABELERS
from halotune.storage.journal import Journal
from halotune.storage.run_folder import RunFolder

VERDICTS, SCORED, FEEDBACK = "verdicts.jsonl", "scored.jsonl", "feedback.jsonl"
# feedback=auto, by the kind of data that the loss takes.
_FORMS = {"pairs": "paired", "labels": "binary", "demonstrations": "binary", "scores": "scored"}


def label(settings: Settings, world: World, arguments: Sequence[str] = ()) -> None:
    form = _FORMS[settings.loss.feedback] if settings.feedback == "auto" else settings.feedback
    labeler, threshold = choose_labeler(settings, world.device), settings.labels.threshold
    if threshold is not None and form != "binary":
        raise UsageError(f"labels.threshold is for binary feedback, not {form}. Leave it out.")
    dropped: Counter[str] = Counter()
    no_threshold = replace(settings, labels=replace(settings.labels, threshold=None))
    examples = iter_examples(open_splits(no_threshold, keeps_unrated=bool(labeler)), settings, dropped)
    samples = [sample for place, example in examples for sample in _samples(place, example)][: settings.n_examples]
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
            _reuse_verdicts(run)
        scores = _score(samples, labeler, folder, should_stop) if labeler else [sample.score for sample in samples]
        scored = [(sample, score) for sample, score in zip(samples, scores, strict=True) if score is not None]
        write_lines(folder / SCORED, scored_rows(scored))
        counts = {"samples": len(samples), "unreadable": len(samples) - len(scored), "dropped": dict(dropped)}
        cutoff = labeler.default_threshold if threshold is None and labeler else threshold
        return counts | _write_feedback(scored, form, cutoff, folder)

    _print_summary(run.execute(work, world, arguments), folder)


def _samples(place: str, example: Example) -> Iterator[Sample]:
    """In a conversation, only the last turn is labelled."""
    for reply in example.replies:
        *earlier, last = reply.turns
        if last.get("tool_calls"):
            raise UsageError(f"{place}: the reply is a tool call, and only text can be labelled.")
        prompt = Prompt.of(place, replace(example, prompt=(*example.prompt, *earlier)))
        yield Sample(prompt, last["content"], reply.cut_off, reply.score)


def _check(samples: list[Sample], form: str, labeler: Labeler | None, dropped: Counter[str]) -> None:
    """Runs before any sample is scored, because scoring may cost money."""
    if not samples:
        reasons = ", ".join(f"{count} for {reason}" for reason, count in dropped.items())
        raise UsageError(f"datasets: nothing is left to label. Rows dropped: {reasons or 'none'}.")
    if not labeler and any(sample.score is None for sample in samples):
        raise UsageError(f"mode=label needs something to score the replies: {LABELERS}.")
    if form == "paired" and len({sample.key for sample in samples}) == len({sample.prompt.key for sample in samples}):
        raise UsageError("Pairs need two different replies to a prompt, and none has two. Sample with n_samples=2.")


def _reuse_verdicts(run: Run) -> None:
    """Copies them from a run in the same folder that has the same samples and labeler."""
    ours, keys = run.folder.path / VERDICTS, ("the samples", "the labeler")
    for theirs in () if ours.exists() else sorted(run.folder.path.parent.glob(f"*/{VERDICTS}")):
        identity = RunFolder(theirs.parent).record().get("identity", {})
        if identity != run.identity and all(identity.get(key) == run.identity[key] for key in keys):
            log(f"Reusing the verdicts of {theirs.parent}, which has these samples. overwrite=true scores them again.")
            shutil.copyfile(theirs, ours)
            return


def _score(samples: list[Sample], labeler: Labeler, folder: Path, stop: Callable[[], bool]) -> list[float | None]:
    journal = Journal(folder / VERDICTS)
    scores = labeler.scores(samples, journal, stop)
    if all(score is None for score in scores):
        first = printable(f"{journal[samples[0].key].get('said')!r:.200}")
        raise TrainingError(f"No verdict could be parsed. The first was {first}, and {journal.path} has them all.")
    return scores


def _write_feedback(scored: Scored, form: str, threshold: float | None, folder: Path) -> Summary:
    scores = [score for _, score in scored]
    summary: Summary = {"mean_score": fmean(scores), "feedback": form, "rows": len(scored)}
    rows = scored_rows(scored)
    threshold = default_threshold(scores) if threshold is None else threshold
    if form == "binary" and threshold is not None:
        rows = (row | {"label": row["score"] >= threshold} for row in rows)
        summary |= {"threshold": threshold, "desirable": sum(score >= threshold for score in scores)}
    elif form == "paired":
        rows, summary["rows"] = paired_rows(scored), sum(1 for _ in paired_rows(scored))
    if not summary["rows"] or (form == "binary" and threshold is None):
        raise TrainingError(
            f"The scores do not tell the replies apart, so there is no {form} feedback. They are in "
            f"{folder / SCORED}. Sample more replies, or use a labeler with finer scores."
        )
    write_lines(folder / FEEDBACK, rows)
    return summary


def _print_summary(summary: Summary, folder: Path) -> None:
    for reason, count in summary["dropped"].items():
        log(f"{count:,} rows were dropped for {reason}.")
    log(f"{summary['samples']:,} samples, with a mean score of {summary['mean_score']:.4g}.")
    if summary["unreadable"]:
        log(f"{summary['unreadable']:,} verdicts could not be parsed, and are left out. See {folder / VERDICTS}.")
    if "threshold" in summary:
        log(f"{summary['desirable']:,} are desirable, with a score of {summary['threshold']:.4g} or more.")
        if summary["desirable"] in (0, summary["rows"]):
            log("All the rows have the same label, so there is little to learn. Try another labels.threshold.")
    log(f"{summary['rows']:,} rows of {summary['feedback']} feedback: {folder / FEEDBACK}")

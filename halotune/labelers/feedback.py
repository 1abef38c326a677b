"""Turns scored samples into rows of training data."""

from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any

from halotune.labelers.labeler import Sample

Rows = Iterator[dict[str, Any]]
Scored = Sequence[tuple[Sample, float]]


def scored_rows(scored: Scored) -> Rows:
    for sample, score in scored:
        yield sample.prompt.columns | {"completion": sample.text, "score": score, "cut_off": sample.cut_off}


def default_threshold(scores: Sequence[float]) -> float | None:
    """0.5 for true/false scores, and otherwise the mean. None if all the scores are equal."""
    return 0.5 if {*scores} <= {0, 1} else fmean(scores) if len({*scores}) > 1 else None


def paired_rows(scored: Scored) -> Rows:
    """Pairs a prompt's best reply with its worst, its second best with its second worst, and so on. Skips ties."""
    by_prompt: dict[int, list[tuple[Sample, float]]] = {}
    for sample, score in scored:
        by_prompt.setdefault(sample.prompt.key, []).append((sample, score))
    for group in by_prompt.values():
        group.sort(key=lambda entry: -entry[1])
        for (better, high), (worse, low) in zip(group[: len(group) // 2], reversed(group), strict=False):
            if high > low:
                yield better.prompt.columns | {
                    "chosen": better.text,
                    "rejected": worse.text,
                    "score_chosen": high,
                    "score_rejected": low,
                    "chosen_cut_off": better.cut_off,
                    "rejected_cut_off": worse.cut_off,
                }

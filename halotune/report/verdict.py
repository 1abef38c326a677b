"""A run's result in plain words: whether the weights changed, whether it got better, and what looks wrong."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from halotune.report.run_view import RunView

Tone = Literal["good", "unsure", "bad"]

FEW_EXAMPLES, FEW_STEPS = 30, 10
# Shares that are worth a warning.
MANY_CUT, MANY_DROPPED, RARE_CLASS, SETBACK = 0.02, 0.2, 0.05, 0.05


@dataclass(frozen=True)
class Verdict:
    tone: Tone
    headline: str
    facts: list[str]
    doubts: list[str]


def verdict_on(run: RunView) -> Verdict:
    return Verdict(*_headline(run), list(_facts(run)), [*_doubts_about_training(run), *_doubts_about_data(run)])


def is_degraded(before: dict[str, float], after: dict[str, float]) -> bool:
    """A preference loss can improve all the same."""
    return after.get("eval/perplexity", 0) > 10 * before.get("eval/perplexity", math.inf)


def _headline(run: RunView) -> tuple[Tone, str]:
    if not run.summary:
        has_failed = run.ending and not run.ending.startswith("Stopped")
        return ("bad", "The run failed.") if has_failed else ("unsure", "The run is not finished.")
    tone, finding = _finding(run.before, run.after)
    if run.is_training:
        return tone, f"The weights changed, {'and' if tone == 'good' else 'but'} {finding}."
    return tone, f"{finding.capitalize()}."


def _finding(before: dict[str, float], after: dict[str, float]) -> tuple[Tone, str]:
    if "eval/perplexity" in before and after and "eval/perplexity" not in after:  # JSON has no infinity.
        return "bad", "the held-out perplexity is no longer finite, which a lower lr prevents"
    if after.get("eval/win_rate_high", 1) < 0.5:
        return "bad", "the model loses to its opponent"
    if is_degraded(before, after):
        return "bad", "the perplexity of good held-out replies rose over tenfold, so the model's text may be ruined"
    if "eval/loss" in before and after.get("eval/loss", math.inf) < before["eval/loss"]:
        return "good", "the held-out loss improved"
    if after.get("eval/win_rate_low", 0) > 0.5:
        return "good", "the model beats its opponent"
    if "eval/loss" in before:
        return "bad", "the held-out loss did not improve"
    return (
        "unsure",
        "neither model clearly wins" if "eval/win_rate" in after else "there are no held-out figures to compare",
    )


def _facts(run: RunView) -> Iterator[str]:
    summary, before, after = run.summary, run.before, run.after
    if run.ending and not summary:
        yield run.ending
    if "changed_parameters" in summary:
        yield (
            f"{summary['changed_parameters']:,} of {summary['trainable_parameters']:,} trainable parameters "
            "differ from "
            f"the start, as saved after step {summary['saved_step']:,}."
        )
    changes = [
        f"{name} {before[f'eval/{name}']:.4g} → {after[f'eval/{name}']:.4g}"
        for name in ("loss", "accuracy", "perplexity")
        if f"eval/{name}" in before and f"eval/{name}" in after
    ]
    if changes:
        yield f"On {run.n_evaluated:,} held-out examples: {', '.join(changes)}."
    if "eval/win_rate" in after:
        rate, low, high = (after[f"eval/win_rate{end}"] for end in ("", "_low", "_high"))
        yield (
            f"It wins {rate:.0%} of comparisons (95% interval: {low:.0%} to {high:.0%}), with replies of "
            f"{after['eval/reply_length']:,.0f} characters against {after['eval/opponent_length']:,.0f}."
        )


def _doubts_about_training(run: RunView) -> Iterator[str]:
    before, after, losses = run.before, run.after, run.curves.get("eval/loss", [])
    if skipped := len(run.values("skipped")):
        yield f"{skipped:,} steps were skipped, because their loss or gradient was not finite. Lower lr."
    if run.summary.get("steps", FEW_STEPS) < FEW_STEPS:
        yield f"There were only {run.summary['steps']} steps. Raise n_epochs, or lower model.batch_size."
    if losses and "eval/loss" in after:
        step, least = min(losses, key=lambda point: point[1])
        if step and after["eval/loss"] - least > SETBACK * abs(least):
            yield (
                f"The held-out loss was lowest at step {step:,}, and then rose. early_stopping_patience keeps the "
                "best model."
            )
    if after.get("eval/perplexity", 0) > 2 * before.get("eval/perplexity", math.inf):
        yield (
            "The good held-out replies have become much less likely: their perplexity has more than doubled. Read some "
            "replies. A lower lr, a higher loss.beta or loss.sft_weight holds the model back."
        )
    if before and after.get("eval/accuracy", 1) <= 0.5:
        yield "On held-out data, the model tells good replies from bad no better than chance."
    if after.get("eval/win_rate", 0) > 0.5 and after["eval/reply_length"] > 1.5 * after["eval/opponent_length"]:
        yield "Its replies are much longer than its opponent's, and labelers often reward length."
    if unreadable := after.get("eval/unreadable_verdicts"):
        yield f"{unreadable:,.0f} comparisons are left out of the win rate, because a verdict could not be read."


def _doubts_about_data(run: RunView) -> Iterator[str]:
    if 0 < run.n_evaluated < FEW_EXAMPLES:
        yield f"Only {run.n_evaluated} examples were held out, so their figures may be chance."
    counts = run.data.get("train" if run.is_training else "test")
    if not counts:
        return
    if counts["shared_prompts"]:
        yield (
            f"{counts['shared_prompts']:,} prompts are in both the training and the test data, or in a conversation "
            "that is, which flatters the figures."
        )
    if counts["truncated"] > MANY_CUT * counts["examples"]:
        yield f"{counts['truncated']:,} of {counts['examples']:,} examples were cut to fit model.max_length."
    dropped = sum(
        count for reason, count in counts["dropped"].items() if not reason.startswith(("undesirable", "frac_"))
    )
    if dropped > MANY_DROPPED * (counts["examples"] + dropped):
        yield f"{dropped:,} rows were dropped, and {counts['examples']:,} examples kept."
    rare, common = sorted([counts["desirable"], counts["undesirable"]])
    if 0 < rare < RARE_CLASS * common:
        yield f"One class has only {rare:,} rows, against the other's {common:,}."
    if counts["contradictory"]:
        yield f"{counts['contradictory']:,} replies occur with both verdicts."

"""The summary at the top of the report: a headline, the main results, and warnings."""

import math
from collections.abc import Iterator
from typing import Literal

from halotune.report.run_view import RunView

Tone = Literal["good", "unsure", "bad"]

FEW_EXAMPLES, FEW_STEPS = 30, 10
# The fractions at which the report warns.
MANY_TRUNCATED, MANY_DROPPED, RARE_CLASS, LOSS_INCREASE = 0.02, 0.2, 0.05, 0.05


def is_degraded(before: dict[str, float], after: dict[str, float]) -> bool:
    """Whether perplexity rose over tenfold, which can happen even while a preference loss improves."""
    return after.get("eval/perplexity", 0) > 10 * before.get("eval/perplexity", math.inf)


def headline(run: RunView) -> tuple[Tone, str]:
    if not run.summary:
        has_failed = run.stop_reason and not run.stop_reason.startswith("Stopped")
        return ("bad", "The run failed.") if has_failed else ("unsure", "The run is not finished.")
    tone, finding = _finding(run.before, run.after)
    if run.is_training:
        return tone, f"The weights changed, {'and' if tone == 'good' else 'but'} {finding}."
    return tone, f"{finding.capitalize()}."


def _finding(before: dict[str, float], after: dict[str, float]) -> tuple[Tone, str]:
    if "eval/perplexity" in before and after and "eval/perplexity" not in after:  # JSON has no infinity.
        return "bad", "the held-out perplexity is no longer finite, so lr is too high"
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
        "neither model clearly wins" if "eval/win_rate" in after else "there are no held-out metrics to compare",
    )


def results(run: RunView) -> Iterator[str]:
    summary, before, after = run.summary, run.before, run.after
    if run.stop_reason and not summary:
        yield run.stop_reason
    if "changed_parameters" in summary:
        yield (
            f"{summary['changed_parameters']:,} of {summary['trainable_parameters']:,} trainable parameters "
            f"changed. The model was saved after step {summary['saved_step']:,}."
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
            f"The model wins {rate:.0%} of comparisons (95% interval: {low:.0%} to {high:.0%}), with replies of "
            f"{after['eval/reply_length']:,.0f} characters against {after['eval/opponent_length']:,.0f}."
        )


def warnings(run: RunView) -> list[str]:
    return [*_training_warnings(run), *_data_warnings(run)]


def _training_warnings(run: RunView) -> Iterator[str]:
    before, after, losses = run.before, run.after, run.curves.get("eval/loss", [])
    if skipped := len(run.values("skipped")):
        yield f"{skipped:,} steps were skipped, because their loss or gradient was not finite. Lower lr."
    if run.summary.get("steps", FEW_STEPS) < FEW_STEPS:
        yield f"There were only {run.summary['steps']} steps. Raise n_epochs, or lower model.batch_size."
    if losses and "eval/loss" in after:
        step, lowest = min(losses, key=lambda point: point[1])
        if step and after["eval/loss"] - lowest > LOSS_INCREASE * abs(lowest):
            yield f"The held-out loss rose after step {step:,}. Set early_stopping_patience to keep the best model."
    if after.get("eval/perplexity", 0) > 2 * before.get("eval/perplexity", math.inf):
        yield (
            "The perplexity of good held-out replies has more than doubled, so read some of the model's replies. "
            "A lower lr, a higher loss.beta or a loss.sft_weight keeps the model closer to where it started."
        )
    if before and after.get("eval/accuracy", 1) <= 0.5:
        yield "On held-out data, the model tells good replies from bad no better than chance."
    if after.get("eval/win_rate", 0) > 0.5 and after["eval/reply_length"] > 1.5 * after["eval/opponent_length"]:
        yield "The model's replies are much longer than its opponent's, and labelers often favour long replies."
    if unreadable := after.get("eval/unreadable_verdicts"):
        yield f"{unreadable:,.0f} comparisons are left out of the win rate, because the verdict could not be parsed."


def _data_warnings(run: RunView) -> Iterator[str]:
    if 0 < run.n_evaluated < FEW_EXAMPLES:
        yield f"Only {run.n_evaluated} examples were held out, so the metrics are noisy."
    counts = run.data.get("train" if run.is_training else "test")
    if not counts:
        return
    if counts["shared_prompts"]:
        yield (
            f"{counts['shared_prompts']:,} prompts are in both the training and the test data, or belong to a "
            "conversation that is in both. That makes the held-out metrics look better than they are."
        )
    if counts["truncated"] > MANY_TRUNCATED * counts["examples"]:
        yield f"{counts['truncated']:,} of {counts['examples']:,} examples were truncated to fit model.max_length."
    dropped = sum(n for reason, n in counts["dropped"].items() if not reason.startswith(("undesirable", "frac_")))
    if dropped > MANY_DROPPED * (counts["examples"] + dropped):
        yield f"{dropped:,} rows were dropped, and {counts['examples']:,} examples kept."
    rare, common = sorted([counts["desirable"], counts["undesirable"]])
    if 0 < rare < RARE_CLASS * common:
        yield f"One class has only {rare:,} rows, against the other's {common:,}."
    if counts["contradictory"]:
        yield f"{counts['contradictory']:,} replies are labelled both desirable and undesirable."

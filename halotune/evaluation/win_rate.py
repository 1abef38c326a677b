"""A win rate, with its confidence interval."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

NAMES = ["win_rate", "win_rate_low", "win_rate_high", "unreadable_verdicts"]
_Z = NormalDist().inv_cdf(0.975)


def win_rate(outcomes: Sequence[float | None]) -> dict[str, float]:
    """Wilson's 95% interval over prompts. It gives a tie the variance of a win or a loss, so it is conservative."""
    valid = [outcome for outcome in outcomes if outcome is not None]
    rate, shrink = fmean(valid), _Z**2 / len(valid)
    center = (rate + shrink / 2) / (1 + shrink)
    margin = math.sqrt(shrink * rate * (1 - rate) + shrink**2 / 4) / (1 + shrink)
    values = [rate, max(0, center - margin), min(1, center + margin), len(outcomes) - len(valid)]
    return dict(zip(NAMES, values, strict=True))

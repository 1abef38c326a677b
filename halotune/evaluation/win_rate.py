"""A win rate, with its confidence interval."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean

NAMES = ["win_rate", "win_rate_low", "win_rate_high", "unreadable_verdicts"]
_Z = NormalDist().inv_cdf(0.975)


def win_rate(outcomes: Sequence[float | None]) -> dict[str, float]:
    """Wilson's 95% interval, over prompts. It takes a tie to vary as much as a win or a loss, so it errs wide."""
    read = [outcome for outcome in outcomes if outcome is not None]
    rate, shrink = fmean(read), _Z**2 / len(read)
    middle = (rate + shrink / 2) / (1 + shrink)
    reach = math.sqrt(shrink * rate * (1 - rate) + shrink**2 / 4) / (1 + shrink)
    return dict(
        zip(NAMES, [rate, max(0, middle - reach), min(1, middle + reach), len(outcomes) - len(read)], strict=True)
    )

import pytest

from halotune.trainers.schedule import Schedule


@pytest.mark.parametrize(
    ("kind", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [0.5, 1, 1, 0.85355, 0.5, 0.14645]),
    ],
)
def test_schedules(kind, expected):
    assert [Schedule(kind, 6, 0.3).lr_fraction(i) for i in range(6)] == pytest.approx(expected, abs=1e-5)

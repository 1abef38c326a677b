"""A labeler that fails while a model trains."""

import pytest

from tests.support import plain, tiny
from tests.support.mock_server import completion, failure, material, serving
from tests.support.runs import PLAINLY, assert_same_steps

ROWS = tiny.sample_pairs(16)
# Three steps, each followed by an evaluation of four replies.
SETTINGS = PLAINLY | {"test_fraction": 0.25, "eval_every": 4, "lr": 0.5, "max_new_tokens": 6, "exp_name": "mine"}


def judged_by(server):
    return SETTINGS | {"judge.url": server.url, "judge.model": "m", "judge.retries": 0}


def by_alphabet(request):
    shown = material(request)
    return completion("Winner: A" if shown.get("A", "") < shown.get("B", "") else "Winner: B")


def down_at(step, trouble, folder):
    """It fails while the replies of that step are the newest."""

    def respond(request):
        newest = max((path.stem for path in folder.glob("replies/*/step-*.jsonl")), default=None)
        return trouble if newest == f"step-{step}" else by_alphabet(request)

    return respond


@pytest.mark.parametrize(("step", "trouble"), [(2, failure(503)), (3, failure(400, "no credit"))])
def test_training_goes_on_without_that_evaluations_win_rate(train, tmp_path, capsys, step, trouble):
    with serving(down_at(step, trouble, tmp_path / "runs/mine")) as server:
        run = train("sft", ROWS, judged_by(server))
    assert f"no win rate at step {step}" in capsys.readouterr().out
    assert [record["step"] for record in run.evaluations if "eval/win_rate" not in record] == [step]
    assert ("eval/win_rate" in run.summary["eval_after"]) == (step != 3)
    unjudged = train("sft", ROWS, SETTINGS | {"exp_name": "unjudged"})
    assert plain.largest_difference(run.model, unjudged.model) == 0


@pytest.mark.parametrize("step", [1, 3])
def test_a_run_that_follows_the_win_rate_saves_and_resumes_to_the_same_result(train, fails, tmp_path, step):
    follows = {"eval_metric": "eval/win_rate", "early_stopping_patience": 5}
    with serving(down_at(step, failure(503), tmp_path / "runs/mine")) as server:
        assert f"step-0000000{step}" in fails("sft", ROWS, judged_by(server) | follows, 1)
    with serving(by_alphabet) as server:
        run, whole = (
            train("sft", ROWS, judged_by(server) | follows | {"exp_name": name}) for name in ("mine", "whole")
        )
    assert_same_steps(run.records, whole.records, tolerance=0)
    assert plain.largest_difference(run.model, whole.model) == 0


def test_a_function_that_starts_to_fail_loses_no_training(train, tmp_path, capsys):
    (tmp_path / "tiring.py").write_text(
        "calls = []\ndef score(prompt, completion):\n    calls.append(1)\n    return 1 / (len(calls) <= 4)\n"
    )
    run = train("sft", ROWS, SETTINGS | {"labeler.function": f"{tmp_path}/tiring.py:score"})
    assert run.summary["steps"] == 3 and "ZeroDivisionError" in capsys.readouterr().out


def test_a_wrong_key_is_found_before_the_first_step(fails, tmp_path):
    with serving(lambda _: failure(401)) as server:
        assert "judge.key_variable" in fails("sft", ROWS, judged_by(server))
    assert not (tmp_path / "runs/mine/metrics.jsonl").read_text()

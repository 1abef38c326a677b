"""A run that is stopped, killed or short of disk ends as the uninterrupted one does."""

import datetime
import os
import random
import resource
import shutil
import signal
import time

import pytest
from filelock import FileLock

from halotune.cli import main
from halotune.trainers.engine.engine import Engine
from halotune.trainers.loop import Trainer
from tests.support import plain, tiny
from tests.support.processes import TRAIN, finish, fork
from tests.support.runs import PLAINLY, assert_same_steps, examples_for

pytestmark = pytest.mark.cpu  # These compare runs bit for bit, and some GPU kernels add in no fixed order.

ROWS = examples_for("kto", 20)
USUAL = {"lr": 1e-3, "n_epochs": 2, "model.batch_size": 4, "test_fraction": 0.2, "eval_every": 8, "exp_name": "mine"}
WHOLE = {"exp_name": "whole"}


@pytest.fixture
def interrupted(fails, monkeypatch):
    """Runs until this process gets a real signal, during the given call of a method."""

    def run(settings, call, number=signal.SIGTERM, owner=Trainer, method="_step"):
        calls, original = [], getattr(owner, method)

        def signalling(*arguments):
            calls.append(None)
            if len(calls) == call:
                os.kill(os.getpid(), number)
            return original(*arguments)

        with monkeypatch.context() as patch:
            patch.setattr(owner, method, signalling)
            return fails("kto", ROWS, settings, status=75)

    return run


def assert_same_run(run, expected):
    assert_same_steps(run.records, expected.records, tolerance=0)
    assert plain.largest_difference(run.model, expected.model) == 0


@pytest.mark.parametrize(
    ("number", "settings"),
    [
        (signal.SIGTERM, {}),
        (signal.SIGUSR1, {"precision": "fp16"}),
        (signal.SIGINT, {"model.use_peft": True, "model.quantization": "4bit"}),
        (signal.SIGTERM, {"optimizer": "PagedAdamW8bit"}),
        (signal.SIGTERM, {"optimizer": "Adafactor"}),
        (
            signal.SIGTERM,
            {"schedule": "plateau", "plateau_patience": 1, "early_stopping_patience": 3, "lr": 0.1, "eval_every": 4},
        ),
    ],
    ids=str,
)
def test_a_signal_saves_and_the_same_command_resumes(train, interrupted, number, settings):
    assert "Stopped after step 3" in interrupted(USUAL | settings, 3, number)
    assert_same_run(train("kto", ROWS, USUAL | settings), train("kto", ROWS, USUAL | settings | WHOLE))


def test_the_reference_pass_stops_on_a_signal_and_goes_on_from_there(train, interrupted, monkeypatch):
    assert "while scoring the reference" in interrupted(USUAL, 4, owner=Engine, method="score")
    calls, score = [], Engine.score
    monkeypatch.setattr(Engine, "score", lambda *arguments: calls.append(None) or score(*arguments))
    run, n_resumed = train("kto", ROWS, USUAL), len(calls)
    assert_same_run(run, train("kto", ROWS, USUAL | WHOLE))
    assert len(calls) - 2 * n_resumed == 4


def test_a_template_that_prints_the_date_resumes_on_another_day(train, interrupted, monkeypatch, tmp_path):
    (tmp_path / "dated.jinja").write_text("{{ strftime_now('%d %B %Y') }}" + tiny.CHATML)
    settings = USUAL | {"template": tmp_path / "dated.jinja"}
    expected = train("kto", ROWS, settings | WHOLE)
    interrupted(settings, 3)

    class Later(datetime.date):
        today = staticmethod(lambda: datetime.date(2999, 9, 9))

    monkeypatch.setattr("halotune.commands.job.date", Later)
    assert_same_run(train("kto", ROWS, settings), expected)


def test_twenty_kills_at_random_moments(train, arguments, tmp_path):
    settings = USUAL | {"n_epochs": 16, "save_every": 4}
    command, run = arguments("kto", ROWS, settings)
    chance, log, partial = random.Random(0), run.folder / "metrics.jsonl", run.folder / "checkpoints" / "draft"
    during_a_save = 0
    for round_ in range(20):
        if round_ % 2:  # So that the folder shows a save in this round. The other rounds start with what was left.
            shutil.rmtree(partial, ignore_errors=True)
        stamp = log.stat().st_mtime_ns if log.exists() else None
        child = fork([*TRAIN, *command])
        while child.poll() is None and not (log.exists() and log.stat().st_mtime_ns != stamp):
            time.sleep(0.001)
        time.sleep(chance.uniform(0, 0.05))
        while round_ % 2 and child.poll() is None and not partial.exists():
            pass
        child.kill()
        finish(child, status=-signal.SIGKILL)
        during_a_save += round_ % 2 and partial.exists()
    assert during_a_save >= 3 and list(run.folder.glob("checkpoints/step-*"))
    assert_same_run(train("kto", ROWS, settings), train("kto", ROWS, settings | WHOLE))


@pytest.mark.parametrize("damage", ["a flipped bit", "a cut file", "a missing file", "a changed manifest"])
def test_a_damaged_newest_checkpoint_loses_no_earlier_one(train, interrupted, tmp_path, capsys, damage):
    settings = USUAL | {"save_every": 8}
    interrupted(settings, 5)
    newest = tmp_path / "runs" / "mine" / "checkpoints" / "step-00000005"
    (path,) = newest.glob("*.json" if "manifest" in damage else "*.safetensors")
    content = path.read_bytes()
    flipped = content[:-9] + bytes([content[-9] ^ 1]) + content[-8:]
    path.write_bytes(
        {"a flipped bit": flipped, "a cut file": content[:999]}.get(damage, content.replace(b'"step": 5', b'"step": 6'))
    )
    if damage == "a missing file":
        path.unlink()
    run = train("kto", ROWS, settings)
    assert "Resuming after step 4" in capsys.readouterr().out
    assert_same_run(run, train("kto", ROWS, settings | WHOLE))


def test_a_full_disk_loses_no_earlier_checkpoint(train, interrupted, fails, tmp_path):
    settings = USUAL | {"save_every": 8, "keep_checkpoints": 1}
    interrupted(settings, 3)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (300_000, limits[1]))  # The kernel then fails a checkpoint's write.
    try:
        message = fails("kto", ROWS, settings, status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert "Earlier checkpoints are whole" in message
    assert sorted(path.name for path in (tmp_path / "runs/mine/checkpoints").iterdir()) == [
        "reference",
        "step-00000003",
    ]
    assert_same_run(train("kto", ROWS, settings), train("kto", ROWS, settings | WHOLE))


@pytest.mark.parametrize(("keep_epochs", "steps"), [(False, [11, 12]), (True, [4, 8, 11, 12])])
def test_old_checkpoints_are_pruned(train, keep_epochs, steps):
    run = train("kto", ROWS, USUAL | {"n_epochs": 3, "save_every": 4, "keep_epochs": keep_epochs})
    assert sorted(int(path.name[5:]) for path in run.folder.glob("checkpoints/step-*")) == steps


def test_changed_data_is_noticed_and_two_runs_cannot_write_one_folder(interrupted, refused, tmp_path):
    interrupted(USUAL, 2)
    assert "What differs: the data" in refused("kto", [*ROWS[:-1], ROWS[-1] | {"label": True}], USUAL)
    with FileLock(tmp_path / "runs" / "mine" / ".lock"):
        assert "Another run is writing" in refused("kto", ROWS, USUAL)


@pytest.mark.parametrize("way", [{}, {"model.use_peft": True, "model.quantization": "4bit"}], ids=["full", "qlora"])
def test_export_makes_final_from_a_checkpoint(train, interrupted, refused, tmp_path, way):
    settings = USUAL | way | {"schedule": "constant", "warmup": 0}
    interrupted(settings, 3)
    expected = train("kto", ROWS, settings | WHOLE | {"n_examples": 12})
    main(["mode=export", "exp_name=mine", f"cache_dir={tmp_path / 'runs'}"])
    assert plain.largest_difference(plain.load(tmp_path / "runs/mine/FINAL"), expected.model) == 0

    run = train("kto", ROWS, settings)
    train("kto", ROWS, settings | {"mode": "export", "checkpoint": 3})
    assert plain.largest_difference(plain.load(run.folder / "exports/step-00000003/FINAL"), expected.model) == 0
    assert plain.largest_difference(run.model, expected.model) > 0
    assert "It has these steps: 3" in refused("kto", ROWS, settings | {"mode": "export", "checkpoint": 2})


def test_export_saves_the_template_that_the_run_used(interrupted, tmp_path):
    (tmp_path / "mine.jinja").write_text(tiny.CHATML)
    interrupted(USUAL | {"template": tmp_path / "mine.jinja"}, 2)
    (tmp_path / "mine.jinja").unlink()
    main(["mode=export", "exp_name=mine", f"cache_dir={tmp_path / 'runs'}"])
    assert (tmp_path / "runs/mine/FINAL/chat_template.jinja").read_text() == tiny.CHATML


def test_the_training_command_finds_its_own_run_to_export(train, interrupted, tmp_path):
    interrupted(USUAL | {"exp_name": None}, 2)
    train("kto", ROWS, USUAL | {"exp_name": None, "mode": "export"})
    assert len(list(tmp_path.glob("runs/kto-*/FINAL/model.safetensors"))) == 1


def test_a_resume_on_other_held_out_rows_is_refused(train, fails):
    settings = PLAINLY | {"test_fraction": 0.5, "exp_name": "one", "save_every": 4}
    (train("dpo", examples_for("dpo"), settings).folder / "summary.json").unlink()
    assert "began with n_eval_examples=512" in fails("dpo", examples_for("dpo"), settings | {"n_eval_examples": 2})

"""What a released halotune wrote still opens. tests/stored/format-1 was written by commit e9048b3."""

import shutil

import pytest

from halotune.cli import main
from tests.support.runs import Run, assert_same_steps
from tests.support.tiny import ROOT

COMMAND = "loss=kto model=hf model.name_or_path=model datasets=[pairs.jsonl] precision=fp32 cache_dir=folders"


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "stored"))
    return tmp_path / "stored/folders"


def test_an_unfinished_run_keeps_its_name_and_resumes(stored, capsys):
    (folder,) = stored.glob("kto-*")
    expected = Run(folder).steps  # Its log goes on past its checkpoint, to the end.
    main(f"{COMMAND} model.batch_size=4 test_fraction=0.2 lr=0.01".split())
    assert "Resuming after step 2" in capsys.readouterr().out
    assert_same_steps(Run(folder).steps, expected)


def test_a_finished_run_is_evaluated_and_reported(stored, run_mode):
    run = Run(stored / "loreft")
    evaluation = run_mode("eval", None, {"model.load_from": run.folder})
    assert evaluation.summary["eval_after"] == pytest.approx(run.summary["eval_after"], rel=1e-4, abs=1e-4)
    main(["mode=report", "cache_dir=folders", "runs=[loreft]"])
    assert "the held-out loss improved" in (run.folder / "report.html").read_text()

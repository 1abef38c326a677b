"""Run folders from earlier releases still open, resume and export. tests/stored/README.md says how they were made."""

import shutil
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

import halotune
from halotune.cli import main
from tests.support import plain
from tests.support.runs import Run, assert_same_steps, assert_same_weights
from tests.support.tiny import ROOT

SHARED = "model=hf model.name_or_path=model precision=fp32 cache_dir=folders model.batch_size=4 lr=0.01"
RELEASES = {
    "0.1.0": ("kto-model-6109b818", "loss=kto datasets=[pairs.jsonl] test_fraction=0.2"),
    "0.2.0": ("sft-model-3df960c6", "loss=sft datasets=[chat_log.jsonl] test_fraction=0.25 report_replies=0"),
}


@pytest.fixture
def stored(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(ROOT / "tests/stored/format-1", tmp_path / "stored"))
    return tmp_path / "stored/folders"


@pytest.fixture(params=RELEASES)
def release(request, stored):
    """One run as that release left it at step 2, and as that release finished it."""
    name, options = RELEASES[request.param]
    finished = Run(stored / f"finished-{request.param}")
    return SimpleNamespace(command=f"{SHARED} {options}".split(), unfinished=Run(stored / name), finished=finished)


def report_of(run):
    main(["mode=report", "cache_dir=folders", f"runs=[{run.folder.name}]"])
    return (run.folder / "report.html").read_text()


def export(run):
    main(["mode=export", "cache_dir=folders", f"exp_name={run.folder.name}"])


def assert_loads_with(run, weights):
    loaded = dict(halotune.load(run.folder).named_parameters())
    torch.testing.assert_close(loaded, weights, rtol=0, atol=0)


def test_an_unfinished_run_keeps_its_derived_name_and_resumes_to_the_same_weights(release, stored, capsys):
    folders = set(stored.iterdir())
    main(release.command)
    assert "Resuming after step 2" in capsys.readouterr().out
    assert set(stored.iterdir()) == folders
    assert_same_steps(release.unfinished.steps, release.finished.steps)
    # AdamW magnifies rounding in tiny gradients, which differs between machines. A step moves a weight by about 5e-3.
    assert_same_weights(release.unfinished, release.finished, tolerance=1e-4)


def test_an_unfinished_run_is_reported_exported_and_then_loaded(release):
    run = release.unfinished
    assert "The run is not finished." in report_of(run)
    export(run)
    saved = load_file(run.folder / "checkpoints/step-00000002/process0000-0000.safetensors")
    assert_loads_with(run, {key.removesuffix("/weight"): saved[key] for key in saved if key.endswith("/weight")})


def test_a_finished_run_is_reported_and_loaded(release):
    run = release.finished
    before, after = (run.summary[name]["eval/loss"] for name in ("eval_before", "eval_after"))
    assert f"loss {before:.4g} → {after:.4g}" in report_of(run)
    assert_loads_with(run, load_file(run.folder / "FINAL/model.safetensors"))


def test_training_and_exporting_leave_a_finished_run_untouched(release, capsys):
    folder = release.finished.folder
    before = {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    main([*release.command, f"exp_name={folder.name}"])
    assert "is already finished" in capsys.readouterr().out
    export(release.finished)
    assert "FINAL/ is left untouched" in capsys.readouterr().out
    assert {path: path.read_bytes() for path in before} == before


def test_a_finished_loreft_run_is_evaluated_reported_and_loaded(stored, run_mode):
    run = Run(stored / "loreft")
    evaluation = run_mode("eval", None, {"model.load_from": run.folder})
    assert evaluation.summary["eval_after"] == pytest.approx(run.summary["eval_after"], rel=1e-4, abs=1e-4)
    assert "the held-out loss improved" in report_of(run)
    tokens = torch.arange(8)[None]
    assert not torch.allclose(halotune.load(run.folder)(tokens).logits, plain.load("model")(tokens).logits)

"""What mode=export takes from a run's folder, and what only from the command line."""

import json
import shutil
import sys
from contextlib import suppress

import pytest
import torch
import yaml

from tests.support import plain, tiny
from tests.support.runs import PLAINLY, examples_for

ROWS = examples_for("dpo")
SETTINGS = PLAINLY | {"exp_name": "mine", "save_every": 4, "report_replies": 0}
LAST = {"exp_name": "mine", "checkpoint": 3}
LEAVES_A_MARK = "import pathlib\npathlib.Path({mark!r}).touch()\n"
OWN_LOSS = "from halotune.trainers.losses.paired import DPO\nclass Mine(DPO): pass\n"


def edit_config(run, group, **values):
    config = yaml.safe_load((run.folder / "config.yaml").read_text())
    config[group] |= values
    (run.folder / "config.yaml").write_text(yaml.safe_dump(config))


def assert_last_step_was_exported(run):
    assert plain.largest_difference(plain.load(run.folder / "exports/step-00000003/FINAL"), run.model) == 0


def test_a_loss_is_imported_only_if_the_command_line_names_it(train, run_mode, tmp_path, monkeypatch):
    mark, code = tmp_path / "mark", tmp_path / "exported_loss.py"
    code.write_text(LEAVES_A_MARK.format(mark=str(mark)) + OWN_LOSS)
    run = train(f"{code}:Mine", ROWS, SETTINGS)
    mark.unlink()
    monkeypatch.delitem(sys.modules, "exported_loss")
    monkeypatch.chdir(tmp_path)
    for target in (f"{code}:Mine", "exported_loss.Mine"):
        edit_config(run, "loss", _target_=target)
        assert f"loss={target}" in run_mode("export", None, LAST, 2)
        assert "Mine" in run_mode("export", None, LAST | {"loss": "kto"}, 2)
    edit_config(run, "loss", _target_="halotune.trainers.losses.x/../exported_loss.py:Mine")
    assert "none of them" in run_mode("export", None, LAST, 2)
    with suppress(SystemExit):  # Either refusing the loss or doing without it is safe.
        run_mode("sample", [{"prompt": "Hi"}], {"model.load_from": run.folder, "max_new_tokens": 1})
    assert not mark.exists()
    edit_config(run, "loss", _target_="/elsewhere/exported_loss.py:Mine")
    run_mode("export", None, LAST | {"loss": f"{code}:Mine"})
    assert_last_step_was_exported(run)


def test_a_folder_cannot_allow_pickles(train, run_mode, tmp_path):
    folder = tiny.save_model(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    torch.save(tiny.make_model().state_dict(), folder / "pytorch_model.bin")
    run = train("dpo", ROWS, SETTINGS | {"model.name_or_path": folder, "model.allow_pickle": True})
    assert "model.allow_pickle=true" in run_mode("export", None, LAST, 2)
    run_mode("export", None, LAST | {"model.allow_pickle": True})
    assert_last_step_was_exported(run)


def test_a_folder_cannot_trust_remote_code(train, run_mode, tmp_path, monkeypatch):
    run, mark, model = train("dpo", ROWS, SETTINGS), tmp_path / "mark", tmp_path / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
    (model / "own.py").write_text(LEAVES_A_MARK.format(mark=str(mark)))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    edit_config(run, "model", name_or_path=str(model), trust_remote_code=True)
    assert "model.trust_remote_code=true" in run_mode("export", None, LAST, 2)
    assert not mark.exists()


@pytest.mark.parametrize("then", ["model.load_from", "model.name_or_path"])
def test_a_starting_model_may_move_but_not_change(train, run_mode, llama, tmp_path, then):
    old, new = shutil.copytree(llama, tmp_path / "old"), tmp_path / "new"
    run = train("dpo", ROWS, SETTINGS | {"model.name_or_path": "''", then: old})
    old.rename(new)
    assert "model.load_from=NEW_PLACE" in run_mode("export", None, LAST, 2)
    assert "has changed" in run_mode("export", None, LAST | {"model.load_from": run.folder / "FINAL"}, 2)
    for now in ("model.load_from", "model.name_or_path"):
        run_mode("export", None, LAST | {now: new})
        assert_last_step_was_exported(run)


def test_a_finished_runs_model_is_made_again_only_from_its_own_step(train, run_mode, tmp_path):
    run = train("dpo", ROWS, SETTINGS)
    (run.folder / "FINAL").rename(tmp_path / "kept")
    run_mode("export", None, {"exp_name": "mine"})
    assert plain.largest_difference(run.model, plain.load(tmp_path / "kept")) == 0

    shutil.rmtree(run.folder / "FINAL")
    (run.folder / "checkpoints/step-00000003").rename(run.folder / "checkpoints/step-best")
    message = run_mode("export", None, {"exp_name": "mine"}, 2)
    assert "step 3" in message and "these steps: 2." in message and not (run.folder / "FINAL").exists()

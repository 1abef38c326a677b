"""halotune deletes or replaces only what it wrote, and never an input."""

import os
import shutil
import stat

import pytest

from halotune.cli import main
from tests.support import tiny
from tests.support.runs import PLAINLY, examples_for

ROWS = examples_for("sft")
MINE = PLAINLY | {"exp_name": "mine"}
AGAIN = MINE | {"overwrite": True}


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "runs" / "mine"


def plant(folder, *names, text="The user's own."):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize("record", ['{"mine": 1}', '{"format_version": "2", "identity": "me"}'])
def test_another_tools_run_is_refused(refused, folder, record, overwrite):
    plant(folder, "run.json", "checkpoints/x.pt", text=record)
    before = files_in(folder)
    assert "no halotune run" in refused("sft", ROWS, MINE | {"overwrite": overwrite})
    assert files_in(folder) == before


@pytest.mark.parametrize(
    ("mode", "name"),
    [
        ("train", "run.json"),
        ("train", "used_template.jinja"),
        ("train", "data_report.json"),
        ("check", "data_report.json"),
    ],
)
def test_a_file_with_one_of_our_names_is_not_replaced(refused, folder, mode, name):
    plant(folder, name, text='{"train": 1}')
    assert name in refused("sft", ROWS, AGAIN | {"mode": mode})
    assert files_in(folder) == {name: b'{"train": 1}'}


def test_starting_over_removes_all_of_ours_and_none_of_theirs(train, folder):
    first = MINE | {"save_every": 4, "model.use_peft": True, "test_fraction": 0.2, "early_stopping_patience": 5}
    train("dpo", ROWS, first)
    train("dpo", ROWS, first | {"mode": "export", "checkpoint": 2})
    theirs = [
        *("FINAL/tokenizer.model", "adapter/notes.md", "exports/model.gguf", "exports/step-00000002/FINAL/model.gguf"),
        *("checkpoints/x.pt", "checkpoints/step-00000002/notes.md", "checkpoints/reference/notes.md"),
        *("checkpoints/draft/notes.md", "replies/mine.jsonl", "saving/notes.md", "value_head.safetensors"),
    ]
    plant(folder, *theirs)
    data = tiny.write_jsonl(folder / "FINAL/data.jsonl", ROWS)
    before = files_in(folder)

    train("sft", data, AGAIN | {"save_every": 4})
    fresh, after = train("sft", ROWS, PLAINLY | {"save_every": 4}), files_in(folder)
    assert {name: after[name] for name in after.keys() - files_in(fresh.folder).keys()} == {
        name: before[name] for name in [*theirs, "FINAL/data.jsonl"]
    }


@pytest.mark.parametrize("name", ["FINAL/README.md", "FINAL/generation_config.json", "report.html"])
def test_a_file_that_the_user_put_in_place_of_ours_is_in_the_way(train, refused, folder, name):
    train("sft", ROWS, MINE)
    plant(folder, name)
    before = files_in(folder)
    assert f"{folder / name} is not as halotune wrote it" in refused("sft", ROWS, AGAIN)
    assert files_in(folder) == before


@pytest.mark.parametrize("name", ["FINAL", "checkpoints/step-00000003"])
def test_nothing_is_deleted_through_a_link(train, refused, folder, tmp_path, name):
    train("sft", ROWS, MINE | {"save_every": 12})
    published = (folder / name).rename(tmp_path / "published")
    (folder / name).symlink_to(published)
    before = files_in(published)
    assert "Move it" in refused("sft", ROWS, AGAIN)
    assert files_in(published) == before


def test_no_input_is_deleted_though_we_wrote_it(train, refused, run_mode, folder, llama):
    train("sft", ROWS, MINE)
    before = files_in(folder)
    for setting, name in (("template", "FINAL/chat_template.jinja"), ("model.tokenizer_name_or_path", "FINAL")):
        assert f"would delete {folder / name}" in refused("sft", ROWS, AGAIN | {setting: folder / name})
    assert files_in(folder) == before

    sampling = {"model.name_or_path": llama, "max_new_tokens": 2, "exp_name": "samples"}
    samples = run_mode("sample", ROWS[:2], sampling).folder
    assert "would delete" in run_mode("sample", samples, sampling | {"overwrite": True}, status=2)
    assert (samples / "samples.jsonl").exists()


def test_pruning_leaves_copies_and_they_are_never_resumed_from(train, folder, capsys):
    settings = MINE | {"save_every": 4, "keep_checkpoints": 3}
    train("sft", ROWS, settings)
    checkpoints = folder / "checkpoints"
    for name in ("step-best", "step-00000003-backup", "best-of-all"):
        shutil.copytree(checkpoints / "step-00000003", checkpoints / name)
    shutil.rmtree(checkpoints / "step-00000003")
    plant(checkpoints, "step-00000003.tar", "step-00000001/notes.md")
    (folder / "summary.json").unlink()
    before = files_in(checkpoints)

    train("sft", ROWS, settings | {"keep_checkpoints": 1})
    assert "Resuming after step 2" in capsys.readouterr().out
    after = files_in(checkpoints)
    assert {name for name in before if before[name] != after.get(name)} == {
        f"step-0000000{step}/{name}" for step in (1, 2) for name in ("manifest.json", "process0000-0000.safetensors")
    }


def test_a_report_replaces_only_a_report(train, folder, tmp_path, capsys):
    run = train("sft", ROWS, PLAINLY)
    plant(folder, "report.html", "config.yaml", text="exp_name: mine")
    for runs, expected in ((f"[{run.folder}]", "is not as halotune wrote it"), ("[]", "there is no training run")):
        with pytest.raises(SystemExit, match="2"):
            main(["mode=report", f"cache_dir={tmp_path / 'runs'}", "exp_name=mine", f"runs={runs}"])
        assert expected in capsys.readouterr().err
    assert (folder / "report.html").read_text() == "exp_name: mine"


def test_a_finished_run_whose_model_is_gone_says_so(train, refused, folder):
    train("sft", ROWS, MINE)
    (folder / "FINAL/model.safetensors").unlink()
    assert "its model is gone" in refused("sft", ROWS, MINE)
    assert train("sft", ROWS, AGAIN).model  # Loading raises unless FINAL/ holds a whole model again.


def test_a_folder_that_an_earlier_release_wrote_is_started_over(train, folder):
    shutil.copytree(tiny.ROOT / "tests/stored/format-1/folders/loreft", folder)
    plant(folder, "FINAL/data.txt", "exports/model.gguf")
    train("sft", ROWS, AGAIN)
    fresh = train("sft", ROWS, PLAINLY)
    assert files_in(folder).keys() ^ files_in(fresh.folder).keys() == {"FINAL/data.txt", "exports/model.gguf"}


def test_checkpoints_have_the_umasks_mode(train):
    usual = os.umask(0o027)
    try:
        run = train("dpo", ROWS, PLAINLY | {"save_every": 8})
    finally:
        os.umask(usual)
    files = list(run.folder.glob("checkpoints/step-*/*"))
    assert len(files) == 2 and {stat.S_IMODE(path.stat().st_mode) for path in files} == {0o640}

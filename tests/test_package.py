"""The program as it is shipped."""

import json
import os
import shutil
import subprocess
import sys
import zipfile
from collections import Counter
from pathlib import Path

import pytest
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf

from halotune.runs.validation import check_settings, defaults
from halotune.settings import dotted
from tests.support.tiny import ROOT

SOURCE_FOLDERS = ("config", "dataloaders", "halotune", "models", "trainers")


def test_the_wheel_claims_one_name_and_trains_outside_the_checkout(tmp_path, llama):
    copy = shutil.copytree(
        ROOT,
        tmp_path / "copy",
        symlinks=True,
        ignore=lambda folder, names: [
            name
            for name in names
            if name.startswith(".") or name.endswith(".egg-info") or Path(folder, name) == ROOT / "runs"
        ],
    )
    pip = [sys.executable, "-m", "pip", "--quiet"]
    subprocess.run([*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, copy], check=True)
    (wheel,) = tmp_path.glob("*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert {name.split("/")[0].split("-")[0] for name in names} == {"halotune"}
    sources = [path for folder in SOURCE_FOLDERS for path in (ROOT / folder).rglob("*.*") if path.suffix != ".pyc"]
    expected = {"halotune/" + str(path.relative_to(ROOT)).removeprefix("halotune/") for path in sources}
    assert {name for name in names if name.startswith("halotune/")} == expected

    site = tmp_path / "site"
    subprocess.run([*pip, "install", "--no-deps", "--target", site, wheel], check=True)
    command = [site / "bin" / "halotune", "loss=kto", "model=hf", f"model.name_or_path={llama}", "datasets=[sample]"]
    environment = os.environ | {"PYTHONPATH": str(site)}
    output = subprocess.check_output(
        [*command, "n_examples=8"], cwd=tmp_path, env=environment, stderr=subprocess.STDOUT
    )
    assert output.splitlines()[-1].startswith(b"Report: ")  # And no library's remarks at exit.
    assert len(list(tmp_path.glob("runs/kto-*/FINAL/model.safetensors"))) == 1


def test_no_folder_holds_more_than_14_python_files():
    paths = [path for folder in (*SOURCE_FOLDERS, "scripts", "tests") for path in (ROOT / folder).rglob("*.py")]
    counts = Counter(path.parent for path in paths if path.name != "__init__.py")
    assert counts and {folder: count for folder, count in counts.items() if count > 14} == {}


def test_help_shows_examples_without_importing_torch():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "train.py", "--help"], cwd=ROOT, capture_output=True, text=True
    )
    assert result.returncode == 0 and "halotune loss=kto model=llama7b" in result.stdout
    assert " hydra\n" in result.stderr and " torch\n" not in result.stderr


@pytest.mark.parametrize("path", sorted((ROOT / "config").glob("*/*.yaml")), ids=lambda path: path.stem)
def test_every_shipped_config_is_valid(path):
    choices = {"loss": "sft", "model": "smollm135m", path.parent.name: path.stem}
    extra = (
        []
        if "name_or_path:" in (ROOT / "config/model" / f"{choices['model']}.yaml").read_text()
        else ["model.name_or_path=x"]
    )
    with initialize_config_module("halotune.config", version_base="1.3"):
        composed = compose("config", [*(f"{group}={name}" for group, name in choices.items()), "datasets=[hh]", *extra])
    settings = check_settings(OmegaConf.to_container(composed))
    assert (settings.loss.name, settings.model.name) == (choices["loss"], choices["model"])


def test_the_docs_name_every_setting():
    page = (ROOT / "docs" / "settings.md").read_text()
    assert [name for name in dotted(defaults()) if f"`{name}`" not in page and name != "model.peft.options"] == []


def test_the_gpu_check_imports_no_package_or_syntax_that_a_bare_gpu_machine_lacks(tmp_path):
    program = """if True:
        import sys
        sys.set_lazy_imports_filter(lambda *_: False)
        sys.modules |= dict.fromkeys("hydra omegaconf pydantic datasets openai wandb openpyxl nltk trl".split())
        sys.modules |= dict.fromkeys("bitsandbytes deepspeed kernels".split())
        import scripts.gpu.backends, scripts.gpu.paths, scripts.gpu.speed
        ours = (module for name, module in sys.modules.items() if name.startswith(("halotune", "scripts.")))
        print(*(module.__file__ for module in ours), sep="\\n")
    """
    files = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, text=True).splitlines()
    assert len(files) > 100

    # ruff must hold each of them to Python 3.12. In a copy where each has newer syntax, it must say so of all.
    paths = {tmp_path / Path(file).resolve().relative_to(ROOT.resolve()) for file in files}
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text("lazy import os\n")
    shutil.copy(ROOT / "pyproject.toml", tmp_path)
    lint = [Path(sys.executable).with_name("ruff"), "check", "--output-format=json"]
    found = json.loads(subprocess.run(lint, cwd=tmp_path, capture_output=True).stdout)
    assert {Path(error["filename"]) for error in found if "Python 3.12" in error["message"]} == paths

"""What is saved is finite, readable by others, and names no local path; and an adapter needs no Hub."""

import math
import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest

from halotune.models.export.writer import Exporter
from tests.models.test_adapters import LORA, WAYS
from tests.support import tiny
from tests.support.runs import PLAINLY

PAIRS = tiny.sample_pairs(4)

# bitsandbytes turns to the Hub only on a CPU that has AVX512-BF16.
WITH_AVX512_BF16 = """
import sys
from importlib.machinery import SourceFileLoader

run_module = SourceFileLoader.exec_module

def exec_module(loader, module):
    run_module(loader, module)
    if module.__name__ == "bitsandbytes.functional":
        module.has_avx512bf16 = lambda: sys._getframe(1).f_code.co_name == "<module>"

SourceFileLoader.exec_module = exec_module
from halotune.cli import main
command = sys.argv[1:]
main(command)
main([*command, "model.quantization=4bit", "overwrite=true"])
"""


@pytest.mark.parametrize(
    ("loss", "settings", "weight", "value", "words"),
    [
        ("sft", {"save_dtype": "fp16"}, "q_proj", 1e5, "reaches 1e+05, and float16 holds at most 6.55e+04"),
        ("sft", LORA | {"save_dtype": "fp16"}, "lora_B", 1e7, "float16 holds at most"),
        ("sft", LORA, "lora_", 1e30, "NaN or infinite"),  # Only their product is not finite.
        ("sft", WAYS["loreft"], "loreft_edit", math.inf, "NaN or infinite"),
        ("ppo", {}, "value_head", math.nan, "NaN or infinite"),
    ],
)
def test_only_finite_weights_are_saved(fails, monkeypatch, tmp_path, loss, settings, weight, value, words):
    write = Exporter.write

    def diverged(self, policy, trained, folder):
        tensors = ((name, tensor.clone().fill_(value) if weight in name else tensor) for name, tensor in trained)
        return write(self, policy, tensors, folder)

    monkeypatch.setattr(Exporter, "write", diverged)
    message = fails(loss, PAIRS, PLAINLY | settings, status=1)
    assert words in message and "ower lr" in message
    assert not [path for path in (tmp_path / "runs").rglob("*.safetensors") if "checkpoints" not in path.parts]


def test_saved_files_follow_the_umask_and_the_adapters_card_names_no_path(train, llama):
    earlier = os.umask(0o027)
    try:
        run = train("ppo", PAIRS, PLAINLY | LORA)
    finally:
        os.umask(earlier)
    assert [path.stat().st_mode & 0o777 for path in run.folder.rglob("*.safetensors")] == [0o640] * 3
    card = (run.folder / "adapter/README.md").read_text()
    assert f"An adapter for `{llama.name}`" in card
    assert str(llama.parent) not in card and "More Information Needed" not in card


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"target_modules": ["qproj"]}, "qproj"),
        ({"target_modules": ["q_proj", "v_prj"]}, "no layer v_prj. Did you mean v_proj?"),
        ({"target_modules": ["mlp"]}, "LlamaMLP is not supported"),
        ({"layers_to_transform": [9], "target_modules": ["q_proj"]}, "model.peft does not fit"),
        ({"alora_invocation_tokens": [2]}, "cannot be merged"),
        ({"type": "boft", "boft_block_size": 5}, "divisible"),
    ],
    ids=str,
)
def test_check_refuses_an_adapter_that_training_would(refused, settings, words):
    settings = {f"model.peft.{name}": value for name, value in settings.items()}
    assert words in refused("sft", PAIRS, LORA | settings | {"mode": "check"})


@pytest.mark.parametrize("settings", [{}, {"model.peft.init_lora_weights": "pissa"}, {"model.peft.type": "hira"}])
def test_check_passes_adapters_that_start_from_the_weights_without_reading_them(train, tmp_path, settings):
    folder = tiny.save_model(tmp_path / "model")
    (folder / "model.safetensors").unlink()
    assert train("sft", PAIRS, LORA | settings | {"mode": "check", "model.name_or_path": folder}).json(
        "data_report.json"
    )


def test_an_adapter_on_a_local_model_asks_the_hub_for_nothing(arguments):
    asked = []

    class Hub(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

        do_HEAD = do_POST = do_GET

    with HTTPServer(("127.0.0.1", 0), Hub) as hub:
        Thread(target=hub.serve_forever, daemon=True).start()
        environment = os.environ | {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HUB_OFFLINE": "0"}
        command = [sys.executable, "-c", WITH_AVX512_BF16, *arguments("sft", PAIRS, PLAINLY | LORA)[0]]
        result = subprocess.run(command, env=environment, cwd=tiny.ROOT, capture_output=True, text=True)
        hub.shutdown()
    assert result.returncode == 0, result.stderr
    assert not asked and "gemm_4bit" not in result.stdout + result.stderr

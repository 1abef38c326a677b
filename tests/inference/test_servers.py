"""Sampling and judging through an OpenAI-compatible API: a real server, and a mock one."""

import socket
import sys
import time
from pathlib import Path

from halotune.runtime.supervisor import free_port
from tests.commands.test_sample import GREEDY, PROMPTS
from tests.support import tiny
from tests.support.mock_server import completion, failure, serving
from tests.support.processes import start, wait_until

SAMPLES = [{"prompt": f"Question {number}", "completion": "x" * number} for number in range(1, 11)]


def test_a_real_server_samples_and_judges(run_mode, train):
    """The one model is taught to answer everything with a score, and is served by transformers."""
    rows = [
        {"prompt": pair["prompt"] * (1 + i % 12), "completion": "Score: 7"}
        for i, pair in enumerate(tiny.sample_pairs(32))
    ]
    final = train("sft", rows, {"lr": 0.01, "n_epochs": 12, "model.batch_size": 8, "test_fraction": 0}).folder / "FINAL"
    port = free_port()
    command = [
        Path(sys.executable).with_name("transformers"),
        "serve",
        final,
        "--host",
        "127.0.0.1",
        "--port",
        str(port),
    ]
    server = start([*command, "--device", "cpu"], {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"})

    def is_up():
        with socket.socket() as probe:
            time.sleep(0.1)
            return probe.connect_ex(("127.0.0.1", port)) == 0

    try:
        wait_until(is_up, server)
        api = {"url": f"http://127.0.0.1:{port}/v1", "model": final}
        run = run_mode("sample", PROMPTS, GREEDY | {f"server.{name}": value for name, value in api.items()})
        assert run.lines("samples.jsonl") == run_mode("sample", PROMPTS, GREEDY | {"model.load_from": final}).lines(
            "samples.jsonl"
        )
        labelled = run_mode(
            "label", SAMPLES[:3], {f"judge.{name}": value for name, value in api.items()} | {"feedback": "scored"}
        )
        assert [row["score"] for row in labelled.lines("feedback.jsonl")] == [7, 7, 7]
    finally:
        server.kill()
        server.communicate()


def test_a_server_is_asked_for_seeded_replies(run_mode):
    def respond(request):
        return (
            failure(400, "too long")
            if request["messages"][0]["content"] == "Hi"
            else completion(str(request["seed"]), "length")
        )

    with serving(respond) as server:
        settings = {
            "server.url": server.url,
            "server.model": "m",
            "n_samples": 2,
            "template_args.enable_thinking": False,
        }
        first, again = (run_mode("sample", PROMPTS, settings | {"server.options.top_k": 5}) for _ in range(2))
    assert first.completions == again.completions and len(set(first.completions)) == 10
    assert (first.summary["refused"], first.summary["cut_off"]) == (2, 10)
    asked = {"max_tokens": 512, "temperature": 0.7, "top_k": 5, "chat_template_kwargs": {"enable_thinking": False}}
    assert asked.items() <= server.requests[0].items()

"""Pushing, to a mock Hub that keeps one repository."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from types import SimpleNamespace

import pytest

from tests.support.runs import PLAINLY, examples_for

ROWS = examples_for("sft", 4)


@pytest.fixture
def hub(monkeypatch):
    repo = SimpleNamespace(private=None, files=set(), requests=[])

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            tree = [{"type": "file", "path": name, "size": 1, "oid": "1"} for name in repo.files]
            self.answer(tree if "/tree/" in self.path else {"id": "me/tiny", "private": repo.private})

        def do_POST(self):
            body, status = self.rfile.read(int(self.headers["Content-Length"])), 200
            answer = {"url": f"{address}/me/tiny", "commitUrl": f"{address}/me/tiny/commit/1", "commitOid": "1"}
            if self.path.endswith("/create") and repo.private is None:
                repo.private = json.loads(body).get("visibility") == "private"
            elif self.path.endswith("/create"):
                status = 409
            elif "/preupload/" in self.path:
                files = json.loads(body)["files"]
                answer = {"files": [file | {"uploadMode": "regular", "shouldIgnore": False} for file in files]}
            elif "/commit/" in self.path:
                lines = list(map(json.loads, body.splitlines()))
                repo.files -= {line["value"]["path"] for line in lines if line["key"] == "deletedFile"}
                repo.files |= {line["value"]["path"] for line in lines if line["key"] == "file"}
            self.answer(answer, status)

        def answer(self, content, status=200):
            repo.requests.append(self.path)
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(content).encode())

        def log_message(self, *_):
            pass

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        address = f"http://127.0.0.1:{server.server_port}"
        constants = {"ENDPOINT": address, "HF_HUB_OFFLINE": False}
        for name, value in (constants | {"HF_HUB_DISABLE_XET": True, "HF_HUB_DISABLE_TELEMETRY": True}).items():
            monkeypatch.setattr(f"huggingface_hub.constants.{name}", value)
        monkeypatch.setenv("HF_TOKEN", "not-a-token")
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        yield repo
        server.shutdown()


def files_of(run):
    return {path.name for path in (run.folder / "FINAL").iterdir()}


def test_a_model_is_pushed_only_when_asked_and_privately(train, run_mode, hub):
    run = train("sft", ROWS, PLAINLY)
    run_mode("export", None, {"exp_name": run.folder.name})
    assert hub.requests == []
    run_mode("export", None, {"exp_name": run.folder.name, "hub.repo_id": "me/tiny"})
    assert hub.private is True and hub.files == files_of(run)


def test_a_private_push_to_a_public_repository_uploads_nothing(fails, run_mode, hub):
    hub.private, push = False, {"hub.repo_id": "me/tiny", "exp_name": "mine"}
    assert "hub.private=false" in fails("sft", ROWS, PLAINLY | push)
    assert not hub.files and not any("upload" in path for path in hub.requests)
    run = run_mode("export", None, push | {"hub.private": False})
    assert hub.files == files_of(run)


def test_an_earlier_models_files_are_replaced_and_others_stay(train, hub):
    others = {".gitattributes", "LICENSE", "results.json", "model.gguf", "models/old/model.safetensors"}
    earlier = {"model-00001-of-00002.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "config.json"}
    earlier |= {"adapter_config.json", "adapter_model.safetensors", "loreft.json", "special_tokens_map.json"}
    hub.private, hub.files = True, others | earlier
    run = train("sft", ROWS, PLAINLY | {"hub.repo_id": "me/tiny"})
    assert hub.files == others | files_of(run)


def test_a_users_own_file_is_not_pushed_and_an_edited_card_is(train, run_mode, hub, capsys):
    run = train("sft", ROWS, PLAINLY)
    expected = files_of(run)
    (run.folder / "FINAL/data.jsonl").write_text("private")
    (run.folder / "FINAL/README.md").write_text("My card")
    run_mode("export", None, {"exp_name": run.folder.name, "hub.repo_id": "me/tiny"})
    assert hub.files == expected >= {"README.md"} and "did not write them: data.jsonl" in capsys.readouterr().out

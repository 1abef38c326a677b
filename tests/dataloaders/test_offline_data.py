"""A dataset that was fetched once is read again with no network."""

import gzip
import hashlib
import json
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

import pytest

from halotune.dataloaders.formats.parser import RowParser
from halotune.dataloaders.readers.locations import locate

COMMIT = "c" * 40
HH = {
    f"{part}-base/{side}.jsonl.gz": gzip.compress(json.dumps({"chosen": part, "rejected": side}).encode())
    for part in ("helpful", "harmless")
    for side in ("train", "test")
}
REPOSITORIES = {
    "Anthropic/hh-rlhf": HH | {"README.md": b"HH"},
    "tatsu-lab/alpaca_eval": {"alpaca_eval.json": b'[{"instruction": "Hi"}]', "alpaca_eval.py": b"raise SystemExit"},
    "me/sheet": {"README.md": b"Mine", "train.csv": b"prompt,completion\nAgent?,007\n"},
}


def answer(path, query):
    """The status, headers and body that the Hub would give."""
    is_api = path.startswith("/api/")
    owner, name, *rest = path.removeprefix("/api").removeprefix("/datasets/").split("/")
    files, inside = REPOSITORIES[f"{owner}/{name}"], "/".join(rest[2:])
    headers = {"X-Repo-Commit": COMMIT}
    entries = [
        {"type": "file", "path": file, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
        for file, content in files.items()
    ]
    entries += [{"type": "directory", "path": file.split("/")[0], "oid": COMMIT} for file in files if "/" in file]
    if not is_api:
        if inside not in files:
            return 404, headers | {"X-Error-Code": "EntryNotFound"}, b""
        return 200, headers | {"ETag": hashlib.sha1(files[inside]).hexdigest()}, files[inside]
    if rest[:1] == ["tree"]:
        is_deep = "recursive=true" in query.lower()
        body = [
            entry
            for entry in entries
            if (entry["path"].startswith(inside) if is_deep else entry["path"].rpartition("/")[0] == inside)
        ]
    elif rest[:1] == ["paths-info"]:
        body = [entry for entry in entries if entry["path"] in unquote(query)]
    else:
        body = {"id": f"{owner}/{name}", "sha": COMMIT}
    return 200, headers, json.dumps(body).encode()


@contextmanager
def hub(monkeypatch):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url, sent = urlsplit(self.path), self.rfile.read(int(self.headers["Content-Length"] or 0)).decode()
            status, headers, body = answer(unquote(url.path), url.query + sent)
            self.send_response(status)
            for header in (headers | {"Content-Length": len(body)}).items():
                self.send_header(*header)
            self.end_headers()
            self.wfile.write(body * (self.command != "HEAD"))

        do_HEAD = do_POST = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.02}, daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}"
        for name, value in {
            "huggingface_hub.constants.ENDPOINT": url,
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "huggingface_hub.constants.HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
            "datasets.config.HF_ENDPOINT": url,
            "datasets.config.USE_PARQUET_EXPORT": False,
            "datasets.config.HF_UPDATE_DOWNLOAD_COUNTS": False,
        }.items():
            monkeypatch.setattr(name, value)
        try:
            yield
        finally:
            server.shutdown()


def hh(*parts):
    return [[{"chosen": part, "rejected": side} for part in parts] for side in ("train", "test")]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("hh_helpful", hh("helpful")),
        ("hh_harmless", hh("harmless")),
        ("hh", hh("harmless", "helpful")),
        ("alpacaeval", [[], [{"instruction": "Hi"}]]),
        ("me/sheet", [[{"prompt": "Agent?", "completion": "007"}], []]),
    ],
)
def test_a_fetched_dataset_is_read_offline(name, expected, tmp_path, monkeypatch):
    from huggingface_hub import HfFileSystem

    def set_offline(is_offline):
        HfFileSystem.clear_instance_cache()  # A job starts with nothing in memory.
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", is_offline)
        monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", is_offline)

    def rows():
        found = locate(name, RowParser().is_header)
        return [[row for table in side for _, row in table.records()] for side in (found.train, found.test)]

    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    for setting in ("HF_DATASETS_CACHE", "DOWNLOADED_DATASETS_PATH", "EXTRACTED_DATASETS_PATH"):
        monkeypatch.setattr(f"datasets.config.{setting}", tmp_path / setting)
    with hub(monkeypatch):
        set_offline(False)
        assert rows() == expected
    set_offline(True)
    assert rows() == expected

"""`hf:` models whose configuration cannot be had, from folders and from a hub on this machine."""

import socket
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from huggingface_hub import constants

import itercast

ANSWERS = {
    "gated": (401, "GatedRepo"),
    "unaccepted": (403, "GatedRepo"),
    "missing": (401, "RepoNotFound"),
    "empty": (404, "EntryNotFound"),
    "forbidden": (403, None),
    "broken": (500, None),
}


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        status, code = ANSWERS.get(self.path.split("/")[2], (404, None))
        self.send_response(status)
        if code:
            self.send_header("X-Error-Code", code)
        self.end_headers()

    do_GET = do_HEAD  # noqa: N815

    def log_message(self, *_):
        pass


@pytest.fixture
def use_hub(tmp_path, monkeypatch):
    def at(port):
        address = f"http://127.0.0.1:{port}"
        template = address + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "ENDPOINT", address)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)

    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    monkeypatch.setattr("huggingface_hub.utils._http.time.sleep", lambda _: None)
    with HTTPServer(("127.0.0.1", 0), Hub) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        at(server.server_port)
        yield at
        server.shutdown()


def refusal(source, **options):
    with pytest.raises(itercast.ExportError) as caught:
        itercast.export(f"hf:{source}", **options)
    message = str(caught.value)
    assert not [part for part in ("token=", "site-packages", "OSError") if part in message]
    return message


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        ("gated", "is gated. Ask for access"),
        ("unaccepted", "is gated. Ask for access"),
        ("missing", "shows no model of that name"),
        ("empty", "has no config.json"),
        ("forbidden", "status 403. Check your access"),
        ("broken", "status 500. Try again"),
        ("too/deep", "OWNER/MODEL"),
    ],
)
def test_the_hubs_answers(use_hub, model, cause):
    assert cause in refusal(f"team/{model}")


def test_offline_mode(use_hub, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert "not in the cache, and offline mode is on" in refusal("team/gated")


def test_a_hub_that_cannot_be_reached(use_hub):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        use_hub(deaf.getsockname()[1])
        assert "cannot be reached" in refusal("team/gated")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "has no config.json"),
        (b"{", "not valid JSON"),
        (b"\xff", "not valid JSON"),
        (b"{}", "names no model_type"),
        (b"[1]", "not a JSON object"),
        (b'{"model_type": "unheard-of"}', "does not know the model type 'unheard-of'"),
        (b'{"model_type": "llama", "hidden_size": "wide"}', "hidden_size"),
    ],
)
def test_folders(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "config.json").write_bytes(content)
    assert cause in refusal(tmp_path)

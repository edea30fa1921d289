"""A stand-in for the Hugging Face hub on loopback, which serves repositories with a history of commits."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlparse

import datasets
import huggingface_hub

_FILE = re.compile(r"/(?:datasets/)?(?P<name>[^/]+/[^/]+)/resolve/(?P<revision>[^/]+)/(?P<path>.+)")
_API = re.compile(r"/api/\w+/(?P<name>[^/]+/[^/]+)(?:/(?P<call>[\w-]+)/(?P<revision>[^/]+)/?(?P<path>.*))?")


class Hub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.commits = {}  # by repository and then by hash, oldest first: the bytes of each file

    def push(self, name, files):
        """Adds a commit that changes these files, and returns its hash."""
        history = self.commits.setdefault(name, {})
        commit = hashlib.sha1(f"{name}{len(history)}".encode()).hexdigest()
        history[commit] = next(reversed(history.values()), {}) | files
        return commit


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = unquote(urlparse(self.path).path)
        asked = (_API.fullmatch(url) or _FILE.fullmatch(url)).groupdict()
        history = self.server.commits[asked["name"]]
        commit = asked["revision"] if asked["revision"] in history else next(reversed(history))
        files, path = history[commit], asked["path"]
        listed = [
            {"type": "file", "path": name, "size": len(content), "oid": hashlib.sha1(content).hexdigest()}
            for name, content in files.items()
        ]
        if "call" not in asked:
            body = files.get(path)
        elif asked["call"] == "tree":
            body = None if path else json.dumps(listed).encode()
        elif asked["call"] == "paths-info":
            paths = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            body = json.dumps([each for each in listed if each["path"] in paths]).encode()
        else:
            body = json.dumps({"id": asked["name"], "sha": commit}).encode()
        self.send_response(404 if body is None else 200)
        self.send_header("X-Repo-Commit", commit)
        self.send_header("Content-Length", len(body or b""))
        if body is None:
            self.send_header("X-Error-Code", "EntryNotFound")
        else:
            self.send_header("ETag", hashlib.sha1(body).hexdigest())
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body or b"")

    do_HEAD = do_POST = do_GET

    def log_message(self, *_):
        pass


def set_offline(monkeypatch, is_offline):
    for settings in (huggingface_hub.constants, datasets.config):
        monkeypatch.setattr(settings, "HF_HUB_OFFLINE", is_offline)


@contextmanager
def own_hub(monkeypatch, caches):
    """Yields an empty hub, which the hub's client and `datasets` use in this process, with their caches in `caches`."""
    with Hub() as hub:
        url = f"http://127.0.0.1:{hub.server_port}"
        for name, value in {
            "ENDPOINT": url,
            "HUGGINGFACE_CO_URL_TEMPLATE": url + "/{repo_id}/resolve/{revision}/{filename}",
            "HF_HUB_CACHE": str(caches / "hub"),
            "HF_HUB_DISABLE_TELEMETRY": True,
            "HF_HUB_DISABLE_IMPLICIT_TOKEN": True,
        }.items():
            monkeypatch.setattr(huggingface_hub.constants, name, value)
        for name, value in {
            "HF_ENDPOINT": url,
            "HF_DATASETS_CACHE": caches / "datasets",
            "DOWNLOADED_DATASETS_PATH": caches / "downloads",
            "HF_UPDATE_DOWNLOAD_COUNTS": False,  # these two would call other hosts
            "USE_PARQUET_EXPORT": False,
        }.items():
            monkeypatch.setattr(datasets.config, name, value)
        set_offline(monkeypatch, False)
        threading.Thread(target=hub.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield hub
        finally:
            hub.shutdown()

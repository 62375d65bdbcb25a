"""As much of the Hugging Face Hub's HTTP API as a push needs, on loopback."""

import base64
import hashlib
import json
import os
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN = "hf_for_tests"
USER = "tester"


class StandInHub(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        #: By name: {"private": bool, "files": {name: bytes}, "commits": int}.
        self.repositories = {}
        self.large_files = {}
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()

    def environment(self, home, token=TOKEN):
        """For a client that knows no other endpoint, proxy or token."""
        foreign = re.compile("HF_.*|HUGGING.*|.*_PROXY", re.IGNORECASE)
        return {key: value for key, value in os.environ.items() if not foreign.fullmatch(key)} | {
            "HF_ENDPOINT": self.url,
            "HF_TOKEN": token,
            "HF_HOME": str(home),
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_TELEMETRY": "1",
        }

    def answer(self, path, body):
        """A status and what to send as JSON."""
        if path == "/api/validate-yaml":
            return 200, {}
        if path == "/api/repos/create":
            return self._create(json.loads(body))
        if path.endswith(".git/info/lfs/objects/batch"):
            objects = json.loads(body)["objects"]
            upload = {"actions": {"upload": {"href": f"{self.url}/storage"}}}
            return 200, {"objects": [each | upload for each in objects]}
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)(?:/(preupload|commit)/main)?", path)
        if not found or found[1] not in self.repositories:
            return 404, {"error": "Not found"}
        name, repository = found[1], self.repositories[found[1]]
        if found[2] == "preupload":
            return 200, {"files": [_how_to_upload(each) for each in json.loads(body)["files"]]}
        if found[2] == "commit":
            self._commit(repository, map(json.loads, body.splitlines()))
            return 200, {"commitUrl": f"{self.url}/{name}/commit/{'0' * 40}", "commitOid": "0" * 40}
        siblings = [{"rfilename": each} for each in repository["files"]]
        return 200, {"id": name, "private": repository["private"], "siblings": siblings}

    def _create(self, wish):
        name = f"{wish['organization'] or USER}/{wish['name']}"
        status = 409 if name in self.repositories else 200
        private = bool(wish.get("private")) or wish.get("visibility") == "private"
        self.repositories.setdefault(name, {"private": private, "files": {}, "commits": 0})
        return status, {"url": f"{self.url}/{name}"}

    def _commit(self, repository, lines):
        repository["commits"] += 1
        for kind, value in ((line["key"], line["value"]) for line in lines):
            if kind == "file":
                repository["files"][value["path"]] = base64.b64decode(value["content"])
            elif kind == "lfsFile":
                repository["files"][value["path"]] = self.large_files[value["oid"]]
            elif kind == "deletedFile":
                del repository["files"][value["path"]]


def _how_to_upload(file):
    mode = "regular" if file["path"].endswith((".md", ".json")) else "lfs"
    return {"path": file["path"], "uploadMode": mode, "shouldIgnore": False}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self._body()
        if self.headers["Authorization"] == f"Bearer {TOKEN}":
            self._send(*self.server.answer(self.path.partition("?")[0], body))
        else:
            self._send(401, {"error": "Invalid credentials"})

    do_GET = do_POST

    def do_PUT(self):
        body = self._body()
        self.server.large_files[hashlib.sha256(body).hexdigest()] = body
        self._send(200, {})

    def log_message(self, *_):
        pass

    def _body(self):
        return self.rfile.read(int(self.headers["Content-Length"] or 0))

    def _send(self, status, content):
        data = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

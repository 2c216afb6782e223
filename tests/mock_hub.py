"""A Hugging Face hub on the loopback address, for the real hub client to talk to."""

import hashlib
import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_granted"


class MockHub(ThreadingHTTPServer):
    """`repos` maps an id to a folder. The files of a repository in `gated` need TOKEN, but its listing does not."""

    def __init__(self, repos, gated=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.gated, self.requests = repos, gated, []
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        listing = re.fullmatch(r"/api/models/([^/]+/[^/]+)/tree/main", path)
        file = re.fullmatch(r"/([^/]+/[^/]+)/resolve/[^/]+/(.+)", path)
        repo = (listing or file or [None, None])[1]
        if repo not in self.server.repos:
            return self.answer(401, {"X-Error-Message": "Invalid username or password."})
        folder = self.server.repos[repo]
        if listing:
            names = [str(x.relative_to(folder)) for x in folder.rglob("*") if x.is_file()]
            entries = [{"type": "file", "path": x, "size": (folder / x).stat().st_size, "oid": "0"} for x in names]
            return self.answer(200, {}, json.dumps(entries).encode())
        if repo in self.server.gated and self.headers["Authorization"] != f"Bearer {TOKEN}":
            return self.answer(403 if self.headers["Authorization"] else 401, {"X-Error-Code": "GatedRepo"})
        body = (folder / file[2]).read_bytes()
        commit, etag = (
            hashlib.sha1(repo.encode()).hexdigest(),
            hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest(),
        )
        return self.answer(200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}, body)

    def do_HEAD(self):
        self.do_GET()

    def answer(self, status, headers, body=b""):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": str(len(body))}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *arguments):
        pass

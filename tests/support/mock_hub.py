"""A Hugging Face hub on the loopback address, for the real hub client to talk to."""

import hashlib
import json
import re
from collections import Counter
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

TOKEN = "hf_granted"


class MockHub(ThreadingHTTPServer):
    """`repos` maps an id to a folder. The files of a repository in `gated` need TOKEN, but its listing does not.

    With `xet`, weights are marked as stored with Xet, whose own storage is out of reach, as it is behind a mirror.
    """

    def __init__(self, repos, gated=()):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.repos, self.gated, self.requests = repos, gated, []
        self.cards, self.xet, self.takes_ranges, self.sent = {}, False, True, Counter()
        self.url = f"http://127.0.0.1:{self.server_port}"


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append(path)
        if (repo := path.removeprefix("/api/models/")) in self.server.repos:
            return self.answer(200, {}, json.dumps({"id": repo, "cardData": self.server.cards.get(repo)}).encode())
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
        commit = hashlib.sha1(repo.encode()).hexdigest()
        etag = hashlib.sha1(b"blob %d\0" % len(body) + body).hexdigest()
        status, headers = 200, {"X-Repo-Commit": commit, "ETag": f'"{etag}"'}
        if self.server.xet and file[2].endswith((".safetensors", ".axmodel")):
            headers["X-Xet-Hash"] = hashlib.sha256(body).hexdigest()
            headers["X-Xet-Refresh-Route"] = f"{self.server.url}/xet-read-token"
        if self.server.takes_ranges and (part := re.fullmatch(r"bytes=(\d+)-(\d+)", self.headers["Range"] or "")):
            status, body = 206, body[int(part[1]) : int(part[2]) + 1]
        self.server.sent[repo] += len(body) * (self.command == "GET")
        return self.answer(status, headers, body)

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

"""The real server without a key, for tests that write to its socket and read its log."""

import http.client
import json
import os
import re
import socket
import subprocess
from contextlib import contextmanager

from tests.support import command_after

POST = b"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\n"


class Server:
    def __init__(self, line):
        self.port = int(re.search(r"Serving .* at http://[\d.]+:(\d+)", line)[1])

    def fetch(self, path="/v1/models", body=None, method=None, **headers):
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("POST" if body else "GET"), path, body and json.dumps(body), headers)
        response = connection.getresponse()
        response.text = response.read().decode()
        connection.close()
        return response

    def connect(self, data=b""):
        connection = socket.create_connection(("127.0.0.1", self.port), timeout=30)
        connection.sendall(data)
        return connection


@contextmanager
def serving(model, *flags, before=""):
    """Without a key. `before` runs in the server's process. Its stderr is read only at the end, into `log`."""
    command = command_after(before)
    env = {name: value for name, value in os.environ.items() if name != "AXLLM_API_KEY"}
    command = [*command, "serve", model, "--port", "0", *flags]
    with subprocess.Popen(command, stderr=subprocess.PIPE, encoding="utf-8", env=env) as process:
        try:
            server = Server(process.stderr.readline())
            yield server
        finally:
            process.terminate()
            print(log := process.communicate(timeout=30)[1])
    server.log = log
    assert (process.returncode, "Traceback" in log) == (0, False)

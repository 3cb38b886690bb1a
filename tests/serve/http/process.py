"""A real `tomlm serve` process on loopback."""

import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx2
import openai
from prometheus_client.parser import text_string_to_metric_families

KEY = "open-sesame"
PATIENCE_SECONDS = 300  # Only so that a hang becomes a failure.


def wait_for(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result


class Server:
    def __init__(self, checkpoint, *flags):
        self._folder = tempfile.TemporaryDirectory()
        self._log = Path(self._folder.name) / "log"
        command = [sys.executable, "-m", "tomlm", "serve", checkpoint, "--port=0", "--name=tiny", *flags]
        environment = os.environ | {"TOMLM_API_KEY": KEY, "JAX_LOG_COMPILES": "1"}
        with self._log.open("w") as log:
            self.process = subprocess.Popen(command, stderr=log, env=environment)
        try:
            self.port = int(wait_for(self._announced_port))
        except BaseException:
            self.process.kill()
            raise
        self.url = f"http://127.0.0.1:{self.port}"
        headers = {"Authorization": f"Bearer {KEY}"}
        self.http = httpx2.Client(base_url=self.url, headers=headers, timeout=PATIENCE_SECONDS, trust_env=False)
        direct = openai.DefaultHttpxClient(trust_env=False)
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=KEY, max_retries=0, http_client=direct)

    @property
    def log(self):
        return self._log.read_text()

    def close(self):
        self.http.close()
        self.client.close()
        self.process.kill()
        self.process.wait()
        self._folder.cleanup()

    def metrics(self):
        """Each sample by its name and its labels' values, such as `tomlm_responses_total /health 200`."""
        families = text_string_to_metric_families(self.http.get("/metrics").text)
        return {" ".join([s.name, *s.labels.values()]): s.value for family in families for s in family.samples}

    def wait_until_idle(self):
        held = ("open_requests", "running", "waiting", "pages_used", "adapters_in_use")
        return wait_for(lambda: (now := self.metrics()) and not any(now[f"tomlm_{name}"] for name in held) and now)

    @contextlib.contextmanager
    def post_and_leave(self, path, body, missing=0):
        """Sends a request, less its last `missing` bytes, and hangs up when the block ends."""
        data = json.dumps(body).encode()
        head = f"POST {path} HTTP/1.1\r\nHost: test\r\nAuthorization: Bearer {KEY}\r\n"
        with socket.create_connection(("127.0.0.1", self.port), PATIENCE_SECONDS) as connection:
            connection.sendall(f"{head}Content-Length: {len(data) + missing}\r\n\r\n".encode() + data)
            yield connection

    def _announced_port(self):
        assert self.process.poll() is None, self.log
        return (found := re.search(r"Serving tiny at http://127\.0\.0\.1:(\d+)/v1", self.log)) and found[1]

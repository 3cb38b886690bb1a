"""One page, from two origins, in headless Chromium. It reports what it sees to the server that it came from."""

import contextlib
import http.server
import logging
import os
import queue
import shutil
import signal
import subprocess
import threading

import pytest

from tests.serve.http.loopback import serving
from tests.serve.http.process import PATIENCE_SECONDS, wait_for
from tests.serve.protocol.scripted import scripted

pytestmark = pytest.mark.full

# A form of type text/plain sends NAME=VALUE with no preflight, and these two spell a valid body.
PAGE = b"""<!doctype html>
<form method="post" enctype="text/plain"><input name='{"prompt": "a' value='b"}'></form>
<script type="module">
const api = new URLSearchParams(location.search).get("api");
const report = text => fetch("/", {method: "POST", body: text});
try {
  const response = await fetch(`${api}/v1/chat/completions`, {
    method: "POST",
    headers: {"Content-Type": "application/json", "Authorization": "Bearer unused"},
    body: JSON.stringify({messages: [{role: "user", content: "Hi"}], stream: true}),
  });
  let received = "";
  for await (const piece of response.body.pipeThrough(new TextDecoderStream())) {
    const events = (received + piece).split("\\n\\n");
    received = events.pop();
    for (const data of events.map(event => event.slice("data: ".length))) {
      const text = data === "[DONE]" ? data : JSON.parse(data).choices[0].delta.content;
      if (text) await report(text);
    }
  }
} catch (error) {
  await report(error.name);
  document.forms[0].action = `${api}/v1/completions`;
  document.forms[0].submit();
}
</script>
"""
OFFLINE = (
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-quic",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
    "--no-first-run",
    "--no-proxy-server",
)


@contextlib.contextmanager
def site():
    """Yields the page's origin, and a function that waits for its next report."""
    reports = queue.SimpleQueue()

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200)
            self.send_header("Content-Type", "text/html")
            self.end_headers()
            self.wfile.write(PAGE)

        def do_POST(self):
            reports.put(self.rfile.read(int(self.headers["Content-Length"])).decode())
            self.send_response(204)
            self.end_headers()

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}", lambda: reports.get(timeout=PATIENCE_SECONDS)
        finally:
            server.shutdown()


@contextlib.contextmanager
def browsing(url, profile):
    chromium = shutil.which("chromium") or pytest.skip("There is no chromium on PATH.")
    command = [chromium, "--headless", "--disable-gpu", *OFFLINE, f"--user-data-dir={profile}", url]
    if os.geteuid() == 0:  # Chromium won't start its sandbox as root.
        command.insert(1, "--no-sandbox")
    with subprocess.Popen(command, start_new_session=True) as browser:
        try:
            yield
        finally:
            os.killpg(browser.pid, signal.SIGKILL)


def test_a_page_from_an_allowed_origin_streams_a_reply(tmp_path):
    service = scripted("Yes")
    engine = service.frontend.engine
    engine.by_token = True
    with (
        site() as (origin, next_report),
        serving(service, "unused", [origin]) as api,
        browsing(f"{origin}/?api={api}", tmp_path),
    ):
        wait_for(lambda: engine._pending)
        for expected in ("Y", "e", "s", "[DONE]"):  # The page has each token before the next exists.
            engine.step()
            assert next_report() == expected


def test_a_page_from_another_origin_is_refused_even_by_a_form(tmp_path, caplog):
    caplog.set_level(logging.INFO, "tomlm.serve")
    service = scripted("Yes")
    with (
        site() as (allowed, _),
        site() as (other, next_report),
        serving(service, None, [allowed]) as api,
        browsing(f"{other}/?api={api}", tmp_path),
    ):
        assert next_report() == "TypeError"
        (post,) = wait_for(lambda: [line for line in caplog.messages if "POST /v1/completions" in line])
    assert " 403 " in post
    assert post.endswith(f"origin={other}")
    assert service.frontend.engine.request is None

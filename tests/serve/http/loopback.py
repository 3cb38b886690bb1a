"""The real app behind the real uvicorn, on a free port of loopback, in a thread of the test's own process."""

import contextlib
import threading

import uvicorn

from tomlm.serve.http import process
from tomlm.serve.http.app import create_app


@contextlib.contextmanager
def serving(service, api_key=None, origins=(), batches=None):
    """Yields the server's URL."""
    with process.claim("127.0.0.1", 0) as listener:
        app = create_app(service, api_key=api_key, max_requests=8, origins=origins, batches=batches)
        server = uvicorn.Server(process.configure(app, listener))
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield f"http://127.0.0.1:{listener.getsockname()[1]}"
        finally:
            server.should_exit = True
            thread.join()

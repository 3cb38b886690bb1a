"""Which web pages may use the server. A browser names the page's origin in every request that could cause work."""

from collections.abc import Collection
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from tomlm.core.errors import TomlmError
from tomlm.serve.protocol.errors import RequestError

ANY_ORIGIN = "*"
_DEFAULT_PORTS = {"http": 80, "https": 443}


def parse_origin(text: str) -> str:
    """A value of `--allow-origin`, as a browser would spell it."""
    if text == ANY_ORIGIN:
        return text
    try:
        url = urlsplit(text)
        port = url.port
    except ValueError:
        raise _not_an_origin(text) from None
    has_more = url.path not in ("", "/") or url.query or url.fragment or url.username
    if not url.scheme or not url.hostname or has_more or "*" in url.netloc or not url.netloc.isascii():
        raise _not_an_origin(text)
    origin = f"{url.scheme}://{url.netloc.lower()}"
    return origin.removesuffix(f":{port}") if port == _DEFAULT_PORTS.get(url.scheme) else origin


def check_origin(headers: Headers, allowed: Collection[str]) -> None:
    """Refuse a page of another origin. CORS alone would only hide the reply to a form post, after the work is done."""
    origin = headers.get("origin")
    if origin is None or origin in allowed or ANY_ORIGIN in allowed:
        return
    # A proxy may serve a page and the API from one origin. The browser vouches for that only over HTTPS or on
    # localhost, whereas a Host that matches the origin proves nothing once a stranger points a name at this address.
    if headers.get("sec-fetch-site") == "same-origin":
        return
    message = f"Pages from {origin!r:.200} may not use this server. Start it with --allow-origin and that origin."
    raise RequestError(message, status=403, code="origin_not_allowed")


def _not_an_origin(text: str) -> TomlmError:
    return TomlmError(
        f"--allow-origin takes a scheme, an ASCII host and maybe a port, such as http://localhost:3000, or '*' for "
        f"every page. '{text}' is neither."
    )

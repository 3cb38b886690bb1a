"""Turn the failures of the hub's client into messages that name the cause and the repair."""

import contextlib
import errno
from collections.abc import Iterator

from huggingface_hub import constants, errors

from tomlm.core.errors import TomlmError
from tomlm.core.formats.safetensors import SINGLE


def advice_on_space() -> str:
    return f"Free some space for {constants.HF_HUB_CACHE}, or set HF_HOME to a folder on a larger disk."


@contextlib.contextmanager
def explained(repo: str) -> Iterator[None]:
    """Raise any failure inside the block as a `TomlmError` about this repository."""
    try:
        yield
    except TomlmError:
        raise
    except Exception as error:  # The client lets through its own errors, its HTTP library's and its downloader's.
        raise TomlmError(_explain(repo, error)) from error


def _explain(repo: str, error: BaseException) -> str:
    while isinstance(error, errors.LocalEntryNotFoundError | errors.DryRunError) and error.__cause__:
        error = error.__cause__
    status = error.response.status_code if isinstance(error, errors.HfHubHTTPError) else None
    log_in = "log in with `hf auth login` or set HF_TOKEN"
    if isinstance(error, errors.GatedRepoError):
        return f"{repo} is gated. Accept its terms at {constants.ENDPOINT}/{repo}, then {log_in}."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{repo} has no such revision. Check what follows the @."
    if isinstance(error, errors.RemoteEntryNotFoundError | errors.NotASafetensorsRepoError):
        return (
            f"{repo} lacks {SINGLE}, or a shard that its index lists. "
            "tomlm reads only safetensors: name a copy of the model in that format."
        )
    if isinstance(error, errors.HFValidationError) or status in (401, 403, 404):
        return f"'{repo}' is neither a path nor a model on the hub. Check its spelling. If it is private, {log_in}."
    if constants.HF_HUB_OFFLINE:
        return (
            f"The cache lacks files of {repo}, and HF_HUB_OFFLINE is set. Unset it for one run, or name a local folder."
        )
    if getattr(error, "errno", None) in (errno.ENOSPC, errno.EDQUOT) or "No space left" in str(error):
        return f"The disk filled up while {repo} was downloading. {advice_on_space()}"
    if getattr(error, "errno", None) in (errno.EACCES, errno.EROFS):
        return f"Cannot write to {constants.HF_HUB_CACHE}. Set HF_HOME to a folder of your own."
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return f"Cannot fetch {repo} from {constants.ENDPOINT}: {cause}. Check the connection, or name a local folder."

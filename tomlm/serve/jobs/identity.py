"""A job's identity: all that its results depend on. A job resumes only if none of it has changed."""

import json
from typing import Any

from tomlm.chat.chat_format import read_format
from tomlm.core.contract.drafter import DRAFTER_PLAN, DRAFTER_PREFIX
from tomlm.core.contract.manifest import Manifest
from tomlm.frontend import Frontend
from tomlm.options import LoadOptions


def model_identity(manifest: Manifest) -> dict[str, Any]:
    """What a model's results depend on. Pool sizes, layouts, devices and drafting are free to change between runs."""
    weights = {
        name: (info.dtype, info.encoding and str(info.encoding))
        for name, info in sorted(manifest.weights.items())
        if not name.startswith(DRAFTER_PREFIX)
    }
    # Only rollback's journal is int32.
    cache = sorted({array.dtype for group in manifest.cache_groups for array in group.arrays} - {"int32"})
    return {"model": manifest.identity.model_dump(), "dtypes": [weights, cache]}


def frontend_identity(frontend: Frontend, options: LoadOptions) -> dict[str, Any]:
    """What a job's results depend on that the manifest does not show.

    A job's note in format 1 has none of this, so it is compared only if it was noted. "chat_template_flag" is always
    compared, since no such job can have begun with `--chat-template`.
    """
    plan = json.loads(frontend.any_engine.plan)
    plan.pop(DRAFTER_PLAN, None)  # A drafter changes only the speed.
    template = frontend.chat_template if frontend.has_chat_template else None
    identity: dict[str, Any] = {
        "plan": plan,
        "tokenizer": frontend.tokenizer.json if frontend.has_tokenizer else None,
        "chat_template": template and [template.source, template.tool_source],
    }
    if options.chat_template:
        identity["chat_template_flag"] = True
    return identity


def batch_identity(frontend: Frontend, options: LoadOptions, chat_format: str | None) -> dict[str, Any]:
    """All that the answers to a file of requests depend on."""
    chosen_format = None if chat_format is None else read_format(chat_format).model_dump(exclude_unset=True)
    identity = {"command": "batch", **model_identity(frontend.manifest), "chat_format": chosen_format}
    return identity | frontend_identity(frontend, options) | {"defaults": frontend.defaults}

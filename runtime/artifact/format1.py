"""Read the manifest of an artifact in format 1, which declared no programs because all models had the same three."""

from typing import Any

from tomlm.core.contract.programs import text_programs
from tomlm.core.kernels.profile import profile_of


def upgrade_manifest(manifest: dict[str, Any]) -> dict[str, Any]:
    """The same manifest in format 2. Its exported functions take their arguments in the order declared here."""
    kernels = manifest["kernels"]
    programs = text_programs(
        [group["table_width"] for group in manifest["cache_groups"]],
        manifest["hidden_size"],
        manifest["vocab_size"],
        profile_of(kernels["platform"]).activation_dtype(kernels["dtype"]),
    )
    return manifest | {"format": 2, "programs": programs}

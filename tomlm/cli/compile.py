"""`tomlm compile`: write an artifact."""

from pathlib import Path
from typing import Annotated

import typer

from tomlm.cli.console import Progress
from tomlm.cli.shared import ModelArgument, load_flags
from tomlm.options import DEFAULT_MODEL, LoadOptions


@load_flags
def compile(
    model: ModelArgument = DEFAULT_MODEL,
    *,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder to write.")],
    load_options: LoadOptions,
) -> None:
    """Compile a model into an artifact: a folder that runs without the checkpoint, the spec or the compiler."""
    from tomlm.loading.models import save_artifact

    progress = Progress()
    try:
        save_artifact(model, output, load_options, progress)
    finally:
        progress.mute()

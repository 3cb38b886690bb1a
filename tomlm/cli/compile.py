"""`tomlm compile`: write an artifact."""

from pathlib import Path
from typing import Annotated

import typer

from tomlm.cli.console import Progress
from tomlm.cli.shared import DEFAULT_MODEL, ModelArgument, Options, compile_flags


@compile_flags
def compile(
    model: ModelArgument = DEFAULT_MODEL,
    *,
    output: Annotated[Path, typer.Option("-o", "--output", metavar="DIR", help="The folder to write.")],
    compile_options: Options,
) -> None:
    """Compile a model into an artifact: a folder that runs without the checkpoint, the spec or the compiler."""
    from tomlm.loading.models import save_artifact

    progress = Progress()
    try:
        save_artifact(model, output, compile_options, progress)
    finally:
        progress.mute()

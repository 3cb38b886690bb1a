"""The `tomlm` and `compile-and-run` commands. Each command imports JAX only once it runs."""

import atexit
import contextlib
import gc
import importlib.metadata
import io
import logging
import os
import signal
import sys
import threading
from typing import Annotated, Any, NoReturn

import typer
from typer.core import TyperGroup

from tomlm.cli import batch, bench, chat, compile, decide, embed, run, serve, spec
from tomlm.cli.console import BAD_INPUT, INTERRUPTED, PIPE_CLOSED, show_error, show_notices
from tomlm.cli.flags import CommandWithOptionalValues
from tomlm.core.errors import TomlmError
from tomlm.core.kernels.cuda import driver

_TOO_LITTLE_MEMORY = "Out of memory. Try --quantize int8, or a smaller --kv-memory, --max-context or model."


class _Commands(TyperGroup):
    """Turns the failures that are not bugs into messages and exit statuses."""

    def invoke(self, ctx: Any) -> Any:
        show_notices()
        driver.configure_jax()
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise typer.Exit(PIPE_CLOSED) from None
        except TomlmError as error:
            _fail(str(error))
        except OSError as error:
            _fail(f"{error.filename or 'The system reports'}: {error.strerror or error}.")
        except (MemoryError, RuntimeError, ValueError) as error:  # JAX raises either of the last two.
            if isinstance(error, MemoryError) or "RESOURCE_EXHAUSTED" in str(error):
                _fail(_TOO_LITTLE_MEMORY)
            raise


def _fail(message: str) -> NoReturn:
    show_error(message)
    raise typer.Exit(BAD_INPUT)


app = typer.Typer(
    cls=_Commands,
    help="An LLM inference engine in JAX in which a model is a TOML file.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run.run, chat.chat, compile.compile, serve.serve, batch.batch, decide.decide, embed.embed, bench.bench):
    app.command(cls=CommandWithOptionalValues)(command)
app.add_typer(spec.app, name="spec")


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"tomlm {importlib.metadata.version('tomlm')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Typer takes the flags that come before a command from this signature."""


def _repeat_lost_interrupt(lost: "sys.UnraisableHookArgs") -> None:
    """Send again a Ctrl-C that landed in a finaliser. Python prints and drops those, and JAX runs many."""
    if lost.exc_type is KeyboardInterrupt:
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
    elif str(lost.exc_value) != "Event loop is closed":  # Orbax's other writes say so after one has failed.
        sys.__unraisablehook__(lost)


def main(arguments: list[str] | None = None) -> None:
    # Imports and tracing make many objects that last; Python's 700 would keep rescanning them.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)  # The last collection would free, one by one, what the system takes back at once.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")
    logging.getLogger("tomlm").propagate = False  # Libraries add root handlers, which would repeat each notice.
    sys.unraisablehook = _repeat_lost_interrupt
    try:
        app(arguments, prog_name="tomlm")
    except SystemExit as ending:
        if ending.code in (INTERRUPTED, PIPE_CLOSED):
            # A normal exit would wait for downloads and compilations in other threads, and flush to the dead pipe.
            with contextlib.suppress(OSError):
                sys.stdout.flush()
            os._exit(int(ending.code))
        raise


def compile_and_run() -> None:
    main(["run", *sys.argv[1:]])

"""Work out what `--draft` names: a drafter that is compiled into the model, or a draft model that runs beside it."""

from tomlm.core.errors import TomlmError
from tomlm.core.options import MAX_ROLLBACK, CompileOptions
from tomlm.loading.locating import locate
from tomlm.loading.opened import DrafterChoice, OpenedModel, need_compiler
from tomlm.loading.sources import open_model
from tomlm.options import LoadOptions
from tomlm.runtime.artifact import is_artifact


def find_drafter(options: LoadOptions) -> DrafterChoice | None:
    """The drafter that the options name, if it is one that reads the model's hidden states."""
    if options.draft is None or options.draft == "ngram":
        if options.draft_quantize:
            raise TomlmError("draft_quantize needs a draft model. Name one with draft, or leave it out.")
        return None
    if options.draft == "mtp":
        return DrafterChoice("mtp", options.draft_quantize)
    path = locate(options.draft, weights=False)
    if is_artifact(path):
        return None
    need_compiler(f"{path} is not an artifact")
    from tomlm.compiler.pipeline import is_drafter

    if not is_drafter(path):
        return None
    return DrafterChoice(locate(options.draft, weights=not options.random_weights), options.draft_quantize)


def names_draft_model(options: LoadOptions) -> bool:
    """Whether the options name a whole model, which drafts with a runner and a cache of its own."""
    return options.draft not in (None, "ngram") and find_drafter(options) is None


def open_draft_model(options: LoadOptions) -> OpenedModel:
    chosen = CompileOptions.parse(
        quantize=options.draft_quantize, random_weights=options.random_weights or None, max_rollback=MAX_ROLLBACK
    )
    draft = open_model(options.draft, chosen, relower=options.relower)
    if draft.compiled.manifest.pooler is not None:
        raise TomlmError(f"{options.draft} embeds or scores, so it cannot draft. Name a model that generates.")
    return draft

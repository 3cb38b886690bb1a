"""Compiles each of a model's programs once: when it is first needed, or ahead of time."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Hashable

import jax

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.tower import IMAGE_PREFILL
from tomlm.runtime.execute import count_table, drafting, in_place, page_transfers, reads, step
from tomlm.runtime.execute.cache_misses import calling_on_miss
from tomlm.runtime.execute.placement import Placement, Progress


@dataclasses.dataclass(frozen=True)
class _Recipe:
    description: str
    lower: Callable[[], jax.stages.Lowered]


class Executables:
    """Holds the compiled programs by key. They take fixed shapes, so a call can fail but can never compile again.

    | Key                  | Program                                 |
    |----------------------|-----------------------------------------|
    | A `Bucket`           | A step                                  |
    | `("images", bucket)` | A prefill that holds placeholders       |
    | `("draft", rows)`    | The drafting that follows a step        |
    | `"read"`             | Log-probs from hidden states            |
    | `("copy", group)`    | Copies a page of a cache group          |
    | `("spill", group)`   | Reads pages that are offloaded          |
    | `("fill", group)`    | Writes pages that were offloaded        |
    | `"load adapter"`     | Fills an adapter slot                   |
    | `"load counts"`      | Fills a slot of the penalty counts      |
    | `("count", rows)`    | Updates the penalty counts for a step   |
    """

    def __init__(
        self,
        compiled: CompiledSpec,
        placement: Placement,
        pages: tuple[int, ...],
        vocab: int,
        progress: Progress,
        offloads: bool,
    ) -> None:
        self._placement, self._progress = placement, progress
        self._compiled: dict[Hashable, jax.stages.Compiled] = {}
        self._recipes = _recipes(compiled, placement, pages, vocab, offloads)

    def __len__(self) -> int:
        return len(self._compiled)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._compiled

    def __getitem__(self, key: Hashable) -> jax.stages.Compiled:
        program = self._compiled.get(key)
        if program is None:
            announce = functools.partial(self._announce, key, "Compiling")
            program = self._finish(key, "Preparing", lambda: self._compile(self._recipes[key].lower(), announce))
        return program

    def compile_all(self, threads: int, with_reads: bool) -> None:
        """Tracing holds the interpreter's lock and compiling does not, so one thread traces while others compile."""
        self["load counts"]  # The first compilation on a GPU checks its graphs, so a small one goes first and alone.
        # Programs for images wait for the first image, which may never come.
        left_out: set[Hashable] = {("images", bucket) for bucket in self._placement.manifest.buckets}
        if not with_reads:
            left_out.add("read")
        keys = [key for key in self._recipes if key not in self._compiled and key not in left_out]
        with concurrent.futures.ThreadPoolExecutor(threads, "tomlm-compile") as pool:
            futures = {}
            missed: set[Hashable] = set()
            for index, key in enumerate(keys):
                self._progress("Tracing programs", index, len(keys))
                lowered = self._recipes[key].lower()
                futures[key] = pool.submit(self._compile, lowered, functools.partial(missed.add, key))
            self._progress("Tracing programs", len(keys), len(keys))
            for key, future in futures.items():
                self._finish(key, "Compiling" if key in missed else "Preparing", future.result)

    def _compile(self, lowered: jax.stages.Lowered, on_cache_miss: Callable[[], object]) -> jax.stages.Compiled:
        with calling_on_miss(on_cache_miss):
            return self._placement.compile(lowered)

    def _finish(self, key: Hashable, verb: str, wait: Callable[[], jax.stages.Compiled]) -> jax.stages.Compiled:
        self._announce(key, verb)
        program = self._compiled[key] = wait()
        self._announce(key, verb, done=1)
        return program

    def _announce(self, key: Hashable, verb: str, done: int = 0) -> None:
        """Report progress. A program is "Compiling" only once the compilation cache is known not to hold it."""
        self._progress(f"{verb} {self._recipes[key].description}", done, 1)


def _recipes(
    compiled: CompiledSpec, placement: Placement, pages: tuple[int, ...], vocab: int, offloads: bool
) -> dict[Hashable, _Recipe]:
    """How to lower each program that this model may need, by its key."""
    manifest = compiled.manifest
    recipes: dict[Hashable, _Recipe] = {}

    def add(key: Hashable, description: str, lower: Callable[..., jax.stages.Lowered], *arguments: object) -> None:
        recipes[key] = _Recipe(description, functools.partial(lower, *arguments))

    counts = count_table.abstract_table(placement, vocab)
    add("load counts", "penalties", in_place.lower_slot_fill, placement, counts)
    for bucket in manifest.buckets:
        description = f"{bucket.phase} for {bucket.tokens} {'token' if bucket.tokens == 1 else 'tokens'}"
        arguments = compiled, bucket, pages, placement, vocab
        add(bucket, description, step.lower_step, *arguments)
        if bucket.phase == "prefill" and IMAGE_PREFILL in manifest.programs:
            lower_with_images = functools.partial(step.lower_step, with_images=True)
            add(("images", bucket), f"{description} with images", lower_with_images, *arguments)
        if bucket.phase == "decode" and manifest.drafter is not None:
            add(("draft", bucket.sequences), "drafting", drafting.lower_draft, *arguments)
        add(("count", bucket.sequences), "penalties", count_table.lower_update, placement, bucket.sequences, vocab)
    add("read", "log-probs", reads.lower_read, compiled, placement, vocab)
    for group in range(len(manifest.cache_groups)):
        add(("copy", group), "page copies", in_place.lower_page_copy, placement, pages, group)
        if offloads:
            add(("spill", group), "KV offload", page_transfers.lower_spill, placement, pages, group)
            add(("fill", group), "KV offload", page_transfers.lower_fill, placement, pages, group)
    if manifest.adapter_slots:
        add("load adapter", "adapter loading", in_place.lower_slot_fill, placement, placement.abstract_adapters())
    return recipes

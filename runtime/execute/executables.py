"""Compiles each of a model's programs once: when it is first needed, or ahead of time."""

import concurrent.futures
import dataclasses
import functools
from collections.abc import Callable, Hashable

import jax

from tomlm.core.contract.compiled import CompiledSpec
from tomlm.core.contract.tower import IMAGE_PREFILL
from tomlm.runtime.execute import count_table, drafting, in_place, page_transfers, step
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
        self._recipes: dict[Hashable, _Recipe] = {}

        def add(key: Hashable, description: str, lower: Callable[..., jax.stages.Lowered], *arguments: object) -> None:
            self._recipes[key] = _Recipe(description, functools.partial(lower, *arguments))

        manifest = compiled.manifest
        add(
            "load counts",
            "penalties",
            in_place.lower_slot_fill,
            placement,
            count_table.abstract_table(placement, vocab),
        )
        for bucket in manifest.buckets:
            description = f"{bucket.phase} for {bucket.tokens} {'token' if bucket.tokens == 1 else 'tokens'}"
            add(bucket, description, step.lower_step, compiled, bucket, pages, placement, vocab)
            if bucket.phase == "prefill" and IMAGE_PREFILL in manifest.programs:
                with_images = functools.partial(step.lower_step, with_images=True)
                add(
                    ("images", bucket),
                    f"{description} with images",
                    with_images,
                    compiled,
                    bucket,
                    pages,
                    placement,
                    vocab,
                )
            if bucket.phase == "decode" and manifest.drafter is not None:
                key = "draft", bucket.sequences
                add(key, "drafting", drafting.lower_draft, compiled, bucket, pages, placement, vocab)
            add(("count", bucket.sequences), "penalties", count_table.lower_update, placement, bucket.sequences, vocab)
        add("read", "log-probs", step.lower_read, compiled, placement, vocab)
        for group in range(len(manifest.cache_groups)):
            add(("copy", group), "page copies", in_place.lower_page_copy, placement, pages, group)
            if offloads:
                add(("spill", group), "KV offload", page_transfers.lower_spill, placement, pages, group)
                add(("fill", group), "KV offload", page_transfers.lower_fill, placement, pages, group)
        if manifest.adapter_slots:
            add("load adapter", "adapter loading", in_place.lower_slot_fill, placement, placement.abstract_adapters())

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

    def compile_all(self, threads: int, reads: bool) -> None:
        """Tracing holds the interpreter's lock and compiling does not, so one thread traces while others compile."""
        self["load counts"]  # The first compilation on a GPU checks its graphs, so a small one goes first and alone.
        # Programs for images wait for the first image, which may never come.
        left_out = {("images", bucket) for bucket in self._placement.manifest.buckets} | (set() if reads else {"read"})
        keys = [key for key in self._recipes if key not in self._compiled and key not in left_out]
        with concurrent.futures.ThreadPoolExecutor(threads, "tomlm-compile") as pool:
            futures = {}
            missed: set[Hashable] = set()
            for index, key in enumerate(keys):
                self._progress("Tracing programs", index, len(keys))
                futures[key] = pool.submit(
                    self._compile, self._recipes[key].lower(), functools.partial(missed.add, key)
                )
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

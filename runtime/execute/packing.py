"""From a planned step to the arrays that the device takes, and from its results to tokens."""

import dataclasses
import math
from typing import Any

import numpy as np
from jaxtyping import Int32

from tomlm.core.contract.manifest import Bucket, Manifest
from tomlm.core.contract.programs import block_table
from tomlm.core.kernels.sampling import FAILED, SETTINGS, LogitEdits
from tomlm.runtime.request import MAX_TOP_LOGPROBS, Token
from tomlm.runtime.schedule.adapter_slots import NO_SLOT
from tomlm.runtime.schedule.scheduler import MAX_BURST_STOPS, Step, longest_burst


@dataclasses.dataclass(frozen=True)
class BufferLayout:
    """Where each of a step's inputs lies in one int32 buffer, which is all that the host sends for a plain step."""

    fields: tuple[tuple[str, int, int, tuple[int, ...]], ...]
    groups: int
    bursts: bool

    @classmethod
    def of(cls, manifest: Manifest, bucket: Bucket) -> "BufferLayout":
        count = bucket.sequences
        inputs = manifest.programs[bucket.phase].abstract_inputs(bucket.counts)
        shapes = {name: array.shape for name, array in inputs.items()} | {"live": (1,), "rows": (count,)}
        bursts = bucket.phase == "decode" and count == 1 and longest_burst(manifest) > 1
        if bursts:
            shapes |= {"burst": (1,), "stops": (MAX_BURST_STOPS,)}
        fields, start = [], 0
        for name, shape in {**shapes, "settings": (count, len(SETTINGS))}.items():
            fields.append((name, start, start + math.prod(shape), shape))
            start += math.prod(shape)
        return cls(tuple(fields), len(manifest.cache_groups), bursts)

    @property
    def size(self) -> int:
        return self.fields[-1][2]

    def views(self, buffer: Any) -> dict[str, Any]:
        return {name: buffer[start:stop].reshape(shape) for name, start, stop, shape in self.fields}


def pack(step: Step, layout: BufferLayout) -> Int32[np.ndarray, " size"]:
    buffer = np.zeros(layout.size, np.int32)
    fields = layout.views(buffer)
    tables = [fields[block_table(index)] for index in range(layout.groups)]
    tokens: list[int] = []
    offsets, row = [0], 0
    for index, chunk in enumerate(step.chunks):
        sequence = chunk.sequence
        assert sequence.lease is not None
        tokens += chunk.tokens
        offsets.append(len(tokens))
        for table, holding in zip(tables, sequence.lease.holdings, strict=True):
            first, count, width = holding.first, len(holding.pages), table.shape[1]
            table[index, np.arange(first, first + count) % width if first else slice(count)] = holding.pages
        for back in range(chunk.rows - 1, -1, -1):
            assert sequence.rules is not None
            fields["rows"][row] = len(tokens) - 1 - back
            fields["settings"][row, :-1], fields["settings"][row, -1] = sequence.rules.settings, chunk.stop - back
            row += 1
    count = len(step.chunks)
    fields["tokens"][: len(tokens)], fields["live"][0] = tokens, row
    fields["offsets"][:count], fields["offsets"][count:] = offsets[:-1], offsets[-1]
    fields["lengths"][:count] = [chunk.stop for chunk in step.chunks]
    fields["total_lengths"][:count] = [chunk.horizon for chunk in step.chunks]
    fields["adapter_slots"][:count] = [chunk.sequence.slot for chunk in step.chunks]
    fields["adapter_slots"][count:] = NO_SLOT
    if layout.bursts:
        rules = step.chunks[0].sequence.rules
        stops = list(rules.stop_ids) if rules is not None and step.burst > 1 else []
        fields["burst"][0], fields["stops"][:] = step.burst, stops + [FAILED] * (MAX_BURST_STOPS - len(stops))
    return buffer


def blank_edit(shapes: LogitEdits, name: str) -> np.ndarray:
    """One of the edits, changing nothing."""
    shape = getattr(shapes, name)
    if name == "counts":
        return np.zeros(shape.shape, shape.dtype)
    return np.full(shape.shape, np.iinfo(shape.dtype).max, shape.dtype)


def pack_edits(step: Step, blank: LogitEdits) -> LogitEdits:
    """Replace those of the blank edits, which stay on the device, that some row needs."""
    changed: dict[str, np.ndarray] = {}

    def edit(name: str) -> np.ndarray:
        if name not in changed:
            changed[name] = blank_edit(blank, name)
        return changed[name]

    row = 0
    for chunk in step.chunks:
        rules, rows = chunk.sequence.rules, slice(row, row + chunk.rows)
        if rules is None or not chunk.rows:
            continue
        if rules.is_masked:
            rules.write_allowed(chunk.sequence.tokens, chunk.draft, edit("allowed")[rows])
        if rules.is_penalised:
            rules.write_counts(chunk.sequence.tokens, chunk.draft, edit("counts")[rows])
        if rules.sampling.logit_bias:
            rules.write_biases(edit("biases")[rows])
        row += chunk.rows
    return blank._replace(**changed) if changed else blank


def unpack_top(row: Int32[np.ndarray, " results"], count: int) -> tuple[tuple[int, float], ...]:
    """The top tokens and their log-probs, which end each row of results."""
    if not count:
        return ()
    ids, logprobs = row[-2 * MAX_TOP_LOGPROBS :].reshape(2, -1)[:, :count]
    pairs = zip(ids.tolist(), logprobs.view(np.float32).tolist(), strict=True)
    return tuple((token, logprob) for token, logprob in pairs if logprob > -np.inf)


def unpack_tokens(step: Step, results: Int32[np.ndarray, "rows results"]) -> list[list[Token]]:
    """For each chunk, its burst, or what was sampled up to and including the first that differs from its draft."""
    live = sum(chunk.rows for chunk in step.chunks) * step.burst
    ids, logprobs = results[:live, 0].tolist(), results[:live, 1].view(np.float32).tolist()
    sampled, first = [], 0
    for chunk in step.chunks:
        misses = (row for row, guess in enumerate(chunk.draft, first) if ids[row] != guess)
        rows = range(first, next(misses, first + chunk.rows * step.burst - 1) + 1)
        top = 0 if chunk.sequence.rules is None else chunk.sequence.rules.top_logprobs
        sampled.append([Token(ids[row], logprobs[row], unpack_top(results[row], top)) for row in rows])
        first += chunk.rows
    return sampled

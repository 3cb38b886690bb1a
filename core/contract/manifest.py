"""What the runtime knows about a model. All of it is derived from the plan, and none of it names an architecture."""

import math
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from pydantic import Field

from tomlm.core.contract.drafter import DrafterInfo
from tomlm.core.contract.pooling import PoolerInfo
from tomlm.core.contract.programs import Counts, Program
from tomlm.core.contract.record import Record
from tomlm.core.contract.tower import TowerInfo
from tomlm.core.formats.encodings import Encoding
from tomlm.core.formats.matrix import Matrix
from tomlm.core.formats.selection import select
from tomlm.core.kernels.choice import KernelChoice
from tomlm.core.kernels.profile import DeviceProfile, Residence, profile_of

Phase = Literal["prefill", "decode", "pool"]
MESH_AXES = ("ep", "tp")


class PageArray(Record):
    """One page of one cache array on one device."""

    shape: tuple[int, ...]
    dtype: str


class CacheGroup(Record):
    """Layers that share a page table. Each array of the group has one more, leading axis, which counts pages.

    Slot `p` of a sequence lives in page `table[p // page_size % table_width]`. A `paged` sequence may hold any pages,
    and a `contiguous` one holds a single run. A `ring` holds only those that its window still covers. A `state` group
    is one page for each sequence, whatever its length; a step that starts at slot 0 ignores what that page held.
    """

    layout: Literal["paged", "contiguous", "ring", "state"]
    page_size: int
    table_width: int
    window: int | None
    """For a ring, how many tokens a query sees, its own included."""
    arrays: tuple[PageArray, ...]
    rollback: int = 0
    """For state, how many tokens past its `settled_lengths` a sequence may run, and then take back."""

    @property
    def page_bytes(self) -> int:
        """The size of one page on each device."""
        return sum(math.prod(array.shape) * jnp.dtype(array.dtype).itemsize for array in self.arrays)

    @property
    def is_bounded(self) -> bool:
        return self.layout in ("ring", "state")

    def pages_for(self, tokens: int) -> int:
        """The most pages that a sequence holds at once on its way to this length."""
        return min(-(-tokens // self.page_size), self.table_width)

    def bytes_for(self, tokens: int) -> int:
        return self.pages_for(tokens) * self.page_bytes


class Split(Record):
    """How one axis of a weight is shared out over one axis of the mesh.

    The axis is a row of parts, each `(size, units)`, where a unit (a head, say) is never cut. A device takes its share
    of the units of every part. With fewer units than devices, neighbouring devices hold copies of the same unit.
    """

    axis: int
    over: Literal["tp", "ep"]
    parts: tuple[tuple[int, int], ...]

    def indices(self, index: int, devices: int) -> np.ndarray:
        """The indices along the axis that device `index` of `devices` holds."""
        shares, start = [], 0
        for size, units in self.parts:
            first = start + index * units // devices * (size // units)
            shares.append(np.arange(first, first + max(units // devices, 1) * (size // units)))
            start += size
        return np.concatenate(shares)


class WeightInfo(Record):
    """A weight in its canonical form: whole and untiled."""

    shape: tuple[int, ...]
    dtype: str
    encoding: Encoding | None = None
    """The encoding of a `Matrix`, or None for a bare array."""
    group: int = 0
    """How many inputs of a packed row share a scale."""
    splits: tuple[Split, ...] = ()
    residence: Residence = "device"
    """Where it is kept between uses. Only a stack of experts is ever off the device."""
    active_share: float = 1
    """How much of it one token reads: a part of a stack of experts, and next to none of a table that is looked up."""

    def abstract(self) -> Matrix | jax.ShapeDtypeStruct:
        if self.encoding is None:
            return jax.ShapeDtypeStruct(self.shape, self.dtype)
        return Matrix.abstract(self.shape, self.dtype, self.encoding, self.group)

    def share(self, tp: int, ep: int) -> Matrix | jax.ShapeDtypeStruct:
        """The form of one device's share."""
        selection = {split.axis: split.indices(0, tp if split.over == "tp" else ep) for split in self.splits}
        share: Matrix | jax.ShapeDtypeStruct = select(self.abstract(), selection)
        return share

    @property
    def nbytes(self) -> int:
        return bytes_of(self.abstract())

    def bytes_per_device(self, tp: int, ep: int) -> int:
        return bytes_of(self.share(tp, ep))


def bytes_of(tree: object) -> int:
    """The size of an array, or of a tree of arrays. They may be abstract shapes."""
    return sum(math.prod(leaf.shape) * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


class Rows(Record):
    """Some rows of a stored tensor: `size` of them from `start`, in each of `groups` runs of `stride` rows."""

    groups: int
    stride: int
    start: int
    size: int

    def indices(self) -> list[int]:
        return [group * self.stride + self.start + row for group in range(self.groups) for row in range(self.size)]


class AdapterSite(Record):
    """A place for a low-rank update: one part of one linear map."""

    modules: tuple[str, ...]
    """The names that a checkpoint, and so an adapter, may give the stored module."""
    rows: Rows
    """Which of the module's outputs are this part's."""
    inputs: int
    other_modules: dict[str, Rows] = Field(default_factory=dict)
    """Modules that hold the part in other rows."""
    experts: int = 0
    """How many routed experts there are, if the map is theirs. Their inputs lie end to end, as do their outputs."""

    @property
    def outputs(self) -> int:
        return self.rows.groups * self.rows.size * max(self.experts, 1)


class Identity(Record):
    """Hashes that tell one model from another."""

    spec: str
    weights: str
    tokenizer: str | None
    calibration: str | None = Field(None, exclude_if=lambda digest: digest is None)
    """A hash of the weights that `--calibrate` rounded, if it was used."""


class Bucket(Record):
    """One size that the program named by `phase` is compiled for."""

    phase: Phase
    tokens: int
    sequences: int

    @property
    def counts(self) -> Counts:
        return Counts(tokens=self.tokens, sequences=self.sequences)


class Manifest(Record):
    """Everything that the runtime needs to size, place and call a compiled model."""

    format: Literal[2] = 2
    identity: Identity
    vocab_size: int
    hidden_size: int
    max_context: int
    stop_ids: tuple[int, ...]
    prefill_again_past: int | None
    """Cached tokens change their meaning once a sequence grows past this length, so it is then prefilled again."""
    programs: dict[str, Program]
    buckets: tuple[Bucket, ...]
    """For each phase, in rising size."""
    cache_groups: tuple[CacheGroup, ...]
    weights: dict[str, WeightInfo]
    expert_buffer_bytes: int = 0
    """The room on each device through which the experts that reside elsewhere pass."""
    adapter_sites: dict[str, AdapterSite]
    adapter_slots: int
    adapter_rank: int
    adapter_experts: bool = False
    """Whether the slots have room for the experts' sites, which are most of a model's."""
    kernels: KernelChoice
    attention_kernels: dict[Phase, tuple[str, ...]]
    tp: int
    ep: int
    pooler: PoolerInfo | None = None
    """Set if the model embeds or scores. Its one program is then `pool`, and it has no cache."""
    tower: TowerInfo | None = None
    """Set if this is an image tower's manifest. A tower has no vocabulary, cache or `buckets`."""
    drafter: DrafterInfo | None = None
    """Set if a drafter was compiled into the model."""

    @property
    def profile(self) -> DeviceProfile:
        return profile_of(self.kernels.platform)

    @property
    def devices(self) -> int:
        return self.tp * self.ep

    @property
    def max_sequences(self) -> int:
        """The most sequences that any step holds."""
        return max(bucket.sequences for bucket in self.buckets)

    @property
    def max_prefill_tokens(self) -> int:
        """The most tokens that a prefill step holds."""
        return max(bucket.tokens for bucket in self.buckets if bucket.phase == "prefill")

    @property
    def slotted_sites(self) -> dict[str, AdapterSite]:
        """The adapter sites that a slot holds factors for."""
        return {name: site for name, site in self.adapter_sites.items() if self.adapter_experts or not site.experts}

    @property
    def weight_bytes(self) -> int:
        return sum(info.nbytes for info in self.weights.values())

    @property
    def weight_bytes_per_device(self) -> int:
        """What the weights take of each device's own memory."""
        return self.bytes_residing("device") + self.expert_buffer_bytes

    def bytes_residing(self, residence: Residence) -> int:
        """The size of one device's share of the weights that are kept in this place."""
        kept = (info for info in self.weights.values() if info.residence == residence)
        return sum(info.bytes_per_device(self.tp, self.ep) for info in kept)

    def cache_bytes_for(self, tokens: int) -> int:
        """The most bytes that a sequence holds on each device on its way to this length."""
        return sum(group.bytes_for(tokens) for group in self.cache_groups)

    @property
    def kv_bytes_per_token(self) -> int:
        """The part of a sequence's cache that grows with its length, on each device."""
        return sum(group.page_bytes // group.page_size for group in self.cache_groups if not group.is_bounded)

    @property
    def state_bytes_per_sequence(self) -> int:
        """The part of a sequence's cache that is bounded: rings and recurrent state."""
        return sum(group.page_bytes * group.table_width for group in self.cache_groups if group.is_bounded)

    @property
    def max_rollback(self) -> int | None:
        """How many tokens the recurrent state can take back, or None if there is no such state."""
        return min((group.rollback for group in self.cache_groups if group.layout == "state"), default=None)

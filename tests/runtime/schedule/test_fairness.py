"""Who gets a step's rows and tokens, and what eviction leaves for a chat's next turn."""

import random

import numpy as np
import pytest

from tests.runtime.schedule.rig import Rig
from tests.runtime.toy import PAGE, ROWS, ask, toy_adapter, toy_manifest
from tomlm.core.contract.manifest import Bucket, PageArray
from tomlm.runtime.prompt_images import PromptImages, Tile
from tomlm.runtime.schedule.cache.sizing import size_pool
from tomlm.runtime.schedule.policy import Policy

WIDE = (Bucket(phase="prefill", tokens=128, sequences=ROWS), Bucket(phase="decode", tokens=ROWS, sequences=ROWS))


def text(length, seed=0):
    return random.Random(seed).choices(range(3), k=length)


def turns_until_done(rig, sample, meanwhile=lambda: None):
    for turns in range(400):
        if sample.updates and sample.last.finish_reason:
            return turns
        meanwhile()
        rig.turn()
    pytest.fail("The request is starved.")


@pytest.mark.parametrize("long_prompts", [1, 3])
def test_a_short_request_passes_long_prompts_in_steps_that_are_kept_short(long_prompts):
    rig = Rig(("paged",), (160,), context=640, buckets=WIDE)
    for seed in range(long_prompts):
        rig.request(ask(text(600, seed), 1))
    for _ in range(2):
        rig.turn()
    (short,) = rig.request(ask([1, 2], 2))
    assert turns_until_done(rig, short) <= 3
    sizes = [sum(len(chunk.tokens) for chunk in step.chunks) for step in rig.runner.steps]
    assert sizes[:2] == [128, 128]
    assert sizes[3] == 1 + 32 * long_prompts
    rig.drain()
    rig.check_samples()


def test_a_cpus_chunks_shrink_as_attention_grows():
    manifest = toy_manifest().model_copy(update={"buckets": WIDE})
    group = manifest.cache_groups[0].model_copy(update={"arrays": (PageArray(shape=(PAGE, 2**14), dtype="int32"),)})
    policy = Policy(manifest.model_copy(update={"cache_groups": (group,)}))
    assert [policy.longest_chunk(position, 128) for position in (0, 2048, 10**6)] == [128, 64, 32]


@pytest.mark.parametrize(("crowd", "n"), [([ROWS], 1), ([3 * ROWS], 1), ([ROWS // 2] * 2, 1), ([ROWS], ROWS)], ids=str)
def test_samples_give_up_rows_to_a_new_request(crowd, n):
    rig = Rig(("paged",), (400,))
    for count in crowd:
        rig.request(ask([1, count], 100, n=count))
    for _ in range(5):
        rig.turn()
    assert turns_until_done(rig, rig.request(ask([2, 1], 2, n=n))[-1]) <= (3 if n == 1 else 6)


@pytest.mark.parametrize("layouts", [("paged",), ("contiguous",), ("paged", "ring", "state")], ids="+".join)
@pytest.mark.parametrize("turns", [3, 30, 60])
def test_samples_that_fill_the_pool_give_up_pages_to_a_new_request(layouts, turns):
    rig = Rig(layouts, (24,) * len(layouts))
    rig.request(ask([1, 2], 120, n=4 * ROWS))
    for _ in range(turns):
        rig.turn()
    assert turns_until_done(rig, rig.request(ask(text(40), 20))[0]) <= 20 + 6
    rig.drain()
    rig.check_samples()


def test_a_request_that_needs_the_whole_pool_waits_for_one_sample_and_not_for_all():
    rig = Rig(("paged",), (8,))
    crowd = rig.request(ask([1, 2], 60, n=ROWS))
    for _ in range(10):
        rig.turn()
    turns_until_done(rig, rig.request(ask(text(120), 2))[0])
    assert sum(sample.last.finish_reason is not None for sample in crowd) == 1


def test_a_stream_of_short_requests_does_not_starve_the_samples_that_give_way_to_it():
    rig, seeds = Rig(("paged",), (8,)), iter(range(10_000))

    def arrive():
        while rig.loop.scheduler.usage().waiting < 8:
            rig.request(ask(text(20, next(seeds)), 4))

    for sample in rig.request(ask([1, 2], 40, n=4)):
        turns_until_done(rig, sample, arrive)


def test_a_stream_of_short_requests_starves_neither_a_long_prompt_nor_background_work():
    rig, seeds = Rig(("paged",), (24,)), iter(range(10_000))

    def arrive():
        while rig.loop.scheduler.usage().waiting < 6:
            rig.request(ask(text(20, next(seeds)), 2))

    arrive()
    waiting = [rig.request(ask(text(100, -1 - each), 9, is_background=bool(each)))[0] for each in range(3)]
    for sample in waiting:
        turns_until_done(rig, sample, arrive)


def test_background_work_sits_out_and_gives_up_its_pages_and_adapter_slots():
    rig = Rig(("paged",), (3 * ROWS,))
    for seed in range(2 * ROWS):
        rig.request(ask(text(33, seed), 14, adapter=toy_adapter(seed % 2), is_background=True))
    while rig.loop.scheduler.usage().running < ROWS:
        rig.turn()
    before = len(rig.runner.steps)
    (sample,) = rig.request(ask(text(30, -1), 4, adapter=toy_adapter(2)))
    assert turns_until_done(rig, sample) <= 6
    assert all(sum(chunk.item.is_background for chunk in step.chunks) <= 1 for step in rig.runner.steps[before:])
    rig.drain()
    rig.check_samples()


def test_an_interactive_prompt_passes_a_backlog_of_background_prompts():
    rig = Rig(("paged",), (64,))
    for seed in range(30):
        rig.request(ask(text(64, seed), 1, is_background=True))
    for _ in range(10):
        rig.turn()
    assert turns_until_done(rig, rig.request(ask(text(100, -1), 1))[0]) <= 5


def test_an_image_that_needs_a_whole_step_gets_one_and_is_never_cut():
    rig = Rig(("paged", "state"), (64, 64))
    rig.request(ask([1], 100))
    tile = Tile(np.zeros((1, 1, 3), np.uint8), b"image", np.arange(5, 37)[None])
    (sample,) = rig.request(ask(text(40), 1, images=PromptImages((tile,), sees_whole_tiles=True)))
    assert turns_until_done(rig, sample) <= 5
    chunks = [chunk for step in rig.runner.steps for chunk in step.chunks]
    assert [(chunk.start, chunk.stop) for chunk in chunks if chunk.has_images] == [(5, 37)]


def test_a_batch_bursts_only_while_nothing_waits():
    rig = Rig(("paged",), (64,))
    for seed in range(ROWS + 1):
        rig.request(ask(text(3, seed), 40))
    rig.drain()
    assert {step.burst for step in rig.runner.steps[:39]} == {1}
    for seed in range(ROWS):
        rig.request(ask(text(3, seed), 40))
    rig.drain()
    assert max(step.burst * len(step.chunks) for step in rig.runner.steps) == 8 * ROWS
    rig.check_samples()


@pytest.mark.parametrize(
    "layouts", [("paged",), ("paged", "ring"), ("paged", "state"), ("ring", "state")], ids="+".join
)
@pytest.mark.parametrize("keeps_reply", [True, False], ids=["reply", "no reply"])
def test_chats_that_take_turns_keep_their_prefixes_in_a_pool_too_small_for_all_they_pass(layouts, keeps_reply):
    chats = [text(150 + seed, seed) for seed in range(4)]
    rig = Rig(layouts, tuple(80 if layout == "paged" else 18 for layout in layouts), context=256)
    known = [0] * len(chats)
    for _ in range(3):
        for index, chat in enumerate(chats):
            sample = rig.answer(ask([*chat, 4, 4, 4], 20))  # These open the reply.
            assert sample.last.cached_tokens >= known[index] // PAGE * PAGE
            chat += [4, 4, 4, *sample.ids] if keeps_reply else []
            known[index] = len(chat) - 1
            chat += [3, *text(5, index)]
    rig.check_samples()


def test_rings_and_state_grow_into_the_budget():
    manifest = toy_manifest(("paged", "ring", "state"), context=4096)
    small, large = (size_pool(manifest, budget).pages for budget in (20_000, 2**30))
    assert all(pages > 4 * fewer for pages, fewer in zip(large, small, strict=True))
    assert large[2] >= 16 * ROWS


def test_drafts_that_could_fill_every_row_leave_one_for_a_new_request():
    rig = Rig(("paged",), (64,), drafter="sequential")
    for first in range(3):
        rig.request(ask([first], 100))
    for _ in range(4):
        rig.turn()
    assert sum(chunk.rows for chunk in rig.runner.steps[-1].chunks) == ROWS
    (late,) = rig.request(ask([2, 2], 1))
    rig.turn()
    assert late.ids

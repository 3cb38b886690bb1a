"""Offloaded pages, in memory and on disk, with the fake runner checking every page that a step reads."""

import concurrent.futures
import errno
import logging

import numpy as np
import pytest

from tests.runtime.schedule.fake_runner import HOST_PAGE_BYTES
from tests.runtime.schedule.rig import LAYOUTS, Rig
from tests.runtime.schedule.test_fairness import text
from tests.runtime.toy import CONTEXT, ask, toy_manifest
from tomlm.runtime.prompt_images import PromptImages, Tile
from tomlm.runtime.schedule.cache import disk
from tomlm.runtime.schedule.cache.disk import DiskStore
from tomlm.runtime.schedule.cache.offload import MemoryStore, PageKey

PROMPT = text(100)


def rig_with(layouts, folder=None, size=2**24, identity=b"model"):
    """The pool holds one sequence of the greatest length."""
    page_bytes = (HOST_PAGE_BYTES,) * len(layouts)
    store = DiskStore(size, page_bytes, folder, lambda: identity) if folder else MemoryStore(size, page_bytes)
    groups = toy_manifest(layouts).cache_groups
    return Rig(layouts, tuple(max(group.pages_for(CONTEXT), 2) for group in groups), store=store)


def cached(rig, prompt=PROMPT, count=3):
    sample = rig.answer(ask(prompt, count))
    rig.loop.store.flush()
    rig.check_samples()
    return sample.last.cached_tokens


def folder_bytes(folder):
    return sum(path.stat().st_size for path in folder.iterdir())


@pytest.mark.parametrize("layouts", LAYOUTS, ids="+".join)
def test_evicted_pages_come_back_until_the_cache_is_reset(layouts):
    rig = rig_with(layouts)
    assert [cached(rig, prompt) for prompt in (PROMPT, text(120, 1), text(120, 2), PROMPT)] == [0, 0, 0, 96]
    rig.loop.reset_prefix_cache()
    assert [cached(rig, prompt) for prompt in (PROMPT, text(120, 1))] == [0, 0]


@pytest.mark.parametrize("on_disk", [False, True], ids=["memory", "disk"])
@pytest.mark.parametrize("layouts", [("paged",), ("paged", "ring", "state")], ids="+".join)
def test_a_preempted_sequence_is_not_computed_again(layouts, on_disk, tmp_path):
    rig = rig_with(layouts, tmp_path if on_disk else None)
    for seed in range(3):
        rig.request(ask(text(10 + 3 * seed, seed), 90))
    rig.drain()
    rig.check_samples()
    assert rig.loop.scheduler.preemptions > 0
    assert rig.computed_tokens == 10 + 13 + 16 + 3 * 89


@pytest.mark.parametrize("layouts", LAYOUTS, ids="+".join)
def test_a_prompt_and_its_reply_outlive_the_process_for_that_model_alone(layouts, tmp_path):
    first = rig_with(layouts, tmp_path)
    cached(first, count=20)
    assert cached(rig_with(layouts, tmp_path), [*PROMPT, *first.samples[0][1].ids, 1]) == 112
    assert cached(rig_with(layouts, tmp_path)) == 96
    assert cached(rig_with(layouts, tmp_path, identity=b"another")) == 0


def test_pages_of_new_weights_that_could_not_be_hashed_are_not_stored_as_the_old_ones(tmp_path):
    def identify():
        if loaded:
            raise MemoryError
        return b"model"

    loaded = None
    loaded = Rig(("paged",), (8,), store=DiskStore(2**24, (HOST_PAGE_BYTES,), tmp_path, identify))
    with pytest.raises(MemoryError):
        loaded.loop.reset_prefix_cache()
    cached(loaded)
    assert cached(rig_with(("paged",), tmp_path)) == 0


def test_another_tower_finds_only_the_pages_before_the_image(tmp_path):
    images, found = PromptImages((Tile(np.zeros((1, 1, 3), np.uint8), b"image", np.arange(40, 50)[None]),)), []
    for tower in (b"tower", b"tower", b"tuned"):
        rig = rig_with(("paged",), tmp_path)
        rig.loop.store.tower_identity = tower
        found.append(rig.answer(ask(PROMPT, 1, images=images)).last.cached_tokens)
        rig.loop.store.flush()
    assert found == [0, 96, 32]


@pytest.mark.parametrize("damage", ["cut", "emptied", "flipped", "swapped", "other version"])
def test_a_damaged_page_is_computed_and_stored_again(damage, tmp_path):
    cached(rig_with(("paged",), tmp_path))
    first, *_, third, _, _ = sorted(tmp_path.glob("*.kv"), key=lambda path: -path.stat().st_mtime_ns)
    data = third.read_bytes()
    damaged = {
        "cut": data[:-1],
        "emptied": b"",
        "flipped": data[:-1] + b"\1",
        "swapped": first.read_bytes(),
        "other version": data.replace(disk.MAGIC, disk.MAGIC[:-1] + b"\xff"),
    }
    third.write_bytes(damaged[damage])
    assert [cached(rig_with(("paged",), tmp_path)) for _ in range(2)] == [48, 96]


def test_a_folder_keeps_to_its_size_and_keeps_the_start_of_the_latest_prompt(tmp_path):
    (tmp_path / "notes.kv").write_text("mine")
    for size in (120_000, 50_000):
        for seed in range(4):
            cached(rig_with(("paged",), tmp_path, size), text(100, seed))
            assert folder_bytes(tmp_path) <= size
        assert cached(rig_with(("paged",), tmp_path, size), text(100, 3)) == {120_000: 96, 50_000: 80}[size]
    assert (tmp_path / "notes.kv").read_text() == "mine"


def test_stores_that_share_a_folder_share_its_size_and_read_only_whole_pages(tmp_path):
    def churn(offset):
        store, found = DiskStore(100_000, (4000,), tmp_path, lambda: b"model"), 0
        for number in range(offset, offset + 120):
            if page := store.put(PageKey(0, bytes([number % 40]))):
                page.set_result(np.full(4000, number % 40, np.uint8))
            store.flush()
            if page := store.get(PageKey(0, bytes([(number - 3) % 40]))):
                assert set(page.result().tolist()) == {(number - 3) % 40}
                found += 1
        return found

    with concurrent.futures.ThreadPoolExecutor(2) as threads:
        assert all(threads.map(churn, (0, 17)))
    assert 50_000 < folder_bytes(tmp_path) <= 100_000


def test_a_full_disk_gives_one_warning_and_fails_no_request(tmp_path, monkeypatch, caplog):
    def full(path, data):
        raise OSError(errno.ENOSPC, "No space left on device")

    rig = rig_with(("paged",), tmp_path)
    with monkeypatch.context() as patch, caplog.at_level(logging.WARNING, "tomlm"):
        patch.setattr(disk, "_header", full)
        assert [cached(rig, prompt) for prompt in (PROMPT, text(120, 1))] == [0, 0]
    assert caplog.text.count("No space left") == 1
    assert [path.name for path in tmp_path.iterdir()] == [disk.LEDGER]
    cached(rig)
    assert cached(rig_with(("paged",), tmp_path)) == 96

"""Branches, and the faults that need no real kernel to show them."""

import numpy as np
import pytest

from tests.ptx import Fault
from tests.ptx.snippets import run

SUM_BELOW_LIMIT = """
    mov.b32 %r1, 0;
    mov.b32 %r2, 0;
    setp.eq.u32 %p0, LIMIT, 0;
    @%p0 bra DONE;
AGAIN:
    add.s32 %r1, %r1, %r2;
    add.s32 %r2, %r2, 1;
    setp.lt.u32 %p0, %r2, LIMIT;
    @%p0 bra AGAIN;
DONE:
    shfl.sync.bfly.b32 %r1, %r1, 1, 31, -1;
    st.global.b32 [%out], %r1;
"""


def test_blocks_loop_as_often_as_each_needs():
    sums = run(SUM_BELOW_LIMIT.replace("LIMIT", "%block"), threads=1024, blocks=11)[:, 0]
    np.testing.assert_array_equal(sums, np.repeat([sum(range(block)) for block in range(11)], 1024))


def test_threads_diverge_and_meet_again():
    sums = run(SUM_BELOW_LIMIT.replace("LIMIT", "%thread"))[:, 0]
    assert sums.tolist() == [sum(range(thread ^ 1)) for thread in range(32)]


def test_a_shuffle_waits_for_a_path_that_lies_after_it():
    body = """
        mov.b32 %r1, 1;
        setp.eq.u32 %p0, %thread, 3;
        @%p0 bra RARE;
    JOIN:
        shfl.sync.idx.b32 %r1, %r1, 3, 31, -1;
        st.global.b32 [%out], %r1;
        ret;
    RARE:
        mov.b32 %r1, 2;
        bra JOIN;
    """
    assert run(body)[:, 0].tolist() == [2] * 32


def test_a_barrier_waits_for_a_warp_that_is_busy_with_a_shuffle():
    body = """
        bra START;
    JOIN:
        bar.sync 0;
        ld.shared.b32 %r1, [smem];
        st.global.b32 [%out], %r1;
        ret;
    START:
        setp.ge.u32 %p0, %thread, 32;
        @%p0 bra JOIN;
        shfl.sync.idx.b32 %r1, %thread, 5, 31, -1;
        st.shared.b32 [smem], %r1;
        bra JOIN;
    """
    assert run(body, threads=64)[:, 0].tolist() == [5] * 64


def test_each_block_has_its_own_shared_memory_and_starts_with_nan():
    body = """
        st.shared.b32 [%shared], %block;
        setp.eq.u32 %p0, %block, 1;
        @%p0 ret;
        ld.shared.v2.b32 {%r0, %r1}, [%shared];
        st.global.v4.b32 [%out], {%r0, %r1, %r9, 0};
    """
    first, second, third = run(body, blocks=3)[::32]
    assert (first[0], third[0]) == (0, 2)
    assert np.isnan(second.view(np.float32)).all()
    assert np.isnan(third[1:3].view(np.float32)).all()


READ_OTHER_WARP = "xor.b32 %r1, %shared, 512; ld.shared.b32 %r0, [%r1];"
ONE_THREAD = "setp.eq.u32 %p0, %thread, 0;"
WAIT = "mbarrier.try_wait.parity.shared.b64 %p1, [smem], 0;"


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("ld.global.b32 %r0, [%in+16];", "global access out of bounds"),
        ("ld.global.b32 %r0, [%in+-4];", "global access out of bounds"),
        ("ld.global.v2.b32 {%r0, %r1}, [%in+4];", "misaligned"),
        ("st.global.b32 [%in], 0;", "store to an input"),
        ("st.shared.b32 [%shared+16], 0;", "shared access out of bounds"),
        ("ld.shared.b32 %r0, [%shared+2];", "misaligned"),
        ("brev.b32 %r0, %r0;", "unknown instruction"),
        ("add.cc.u32 %r0, %r0, %r0;", "unknown instruction"),
        ("mov.u32 %r0, %clock;", "cannot parse"),
        (f"st.shared.b32 [%shared], 0; {READ_OTHER_WARP}", "race"),
        (f"{READ_OTHER_WARP} st.shared.b32 [%shared], 0;", "race"),
        (WAIT, "never initialised"),
        (
            f"{ONE_THREAD} @%p0 mbarrier.init.shared.b64 [smem], 65; mbarrier.arrive.shared.b64 _, [smem]; {WAIT}",
            "dead",
        ),
        (f"{ONE_THREAD} @%p0 mbarrier.init.shared.b64 [smem], 63; mbarrier.arrive.shared.b64 _, [smem];", "more arr"),
    ],
)
def test_a_fault_is_raised(body, message):
    with pytest.raises(Fault, match=message):
        run(body, threads=64)


def test_a_barrier_ends_a_race():
    body = f"st.shared.b32 [%shared], %thread; bar.sync 0; {READ_OTHER_WARP} st.global.b32 [%out], %r0;"
    np.testing.assert_array_equal(run(body, threads=64)[:, 0], np.arange(64) ^ 32)


def test_a_block_that_is_too_large_is_refused():
    with pytest.raises(Fault, match="no card launches"):
        run("", threads=2048)

"""Instructions, against values and layouts that are worked out from their definitions in the PTX ISA."""

import ml_dtypes
import numpy as np
import pytest

from tests.ptx.snippets import run

LANE = np.arange(32)
STORE = "st.global.v4.b32 [%out], {%r0, %r1, %r2, %r3};"
ONE, NAN = "0f3F800000", "0f7FC00000"


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("add.s32 %r0, 0x7FFFFFFF, 1", 0x80000000),
        ("div.s32 %r0, -7, 2", -3),
        ("rem.s32 %r0, -7, 2", -1),
        ("div.u32 %r0, -7, 2", 0x7FFFFFFC),
        ("mul.hi.s32 %r0, -2, 0x40000000", -1),
        ("mul.hi.u32 %r0, -2, 0x40000000", 0x3FFFFFFF),
        ("mul.hi.u64 %d0, -1, 6; cvt.u32.u64 %r0, %d0", 5),
        ("mad.wide.s16 %r0, -300, 300, 1", -89999),
        ("min.u32 %r0, -1, 1", 1),
        ("min.s32 %r0, -1, 1", -1),
        ("shr.s32 %r0, -8, 1", -4),
        ("mov.b32 %r1, 40; shr.s32 %r0, -8, %r1", -1),
        ("shr.u32 %r0, -8, 28", 15),
        ("shl.b32 %r0, 1, 32", 0),
        ("shf.l.wrap.b32 %r0, 0xAB000000, 0x00123456, 40", 0x123456AB),
        ("shf.r.clamp.b32 %r0, 1, 2, 40", 2),
        ("bfe.u32 %r0, 0xABCD, 4, 8", 0xBC),
        ("bfe.s32 %r0, 0xABCD, 4, 8", 0xBC - 256),
        ("bfe.s32 %r0, 0x80000000, 28, 8", -8),
        ("bfi.b32 %r0, 0xF12, 0xAAAAAA, 8, 8", 0xAA12AA),
        ("prmt.b32 %r0, 0x33221100, 0x77665544, 0x0527", 0x00552277),
        ("prmt.b32 %r0, 0x00007F80, 0, 0x9810", 0x00FF7F80),
        ("mov.b32 %r1, 0x9814; prmt.b32 %r0, 0x00007F80, 0x44, %r1", 0x00FF7F44),
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x6A", 0x6A),
        ("lop3.b32 %r0, 0xF0, 0xCC, 0xAA, 0x1B", 0xFFFFFF1B),
        ("popc.b32 %r0, 0xF0F1", 9),
        ("clz.b32 %r0, 0x00100001", 11),
        ("mov.b32 {%h0, %h1}, 0x1111AAAA; mov.b32 %r0, {%h1, %h0}", 0xAAAA1111),
        ("mov.b32 {_, %h1}, 0x8001AAAA; cvt.s32.s16 %r0, %h1", 0xFFFF8001),
        ("mov.b32 %r1, 0x1280; cvt.s32.s8 %r0, %r1", -128),
        (f"max.f32 %r0, {NAN}, {ONE}", 0x3F800000),
        (f"max.NaN.f32 %r1, {NAN}, {ONE}; setp.nan.f32 %p0, %r1, %r1; selp.b32 %r0, 1, 0, %p0", 1),
        (f"setp.ne.f32 %p0, {NAN}, {ONE}; selp.b32 %r0, 1, 0, %p0", 0),
        (f"setp.ltu.f32 %p0, {NAN}, {ONE}; selp.b32 %r0, 1, 0, %p0", 1),
        ("setp.lt.u32 %p0, -1, 0; selp.b32 %r0, 1, 0, %p0", 0),
        # (1 + 2**-12)**2 - (1 + 2**-11) is 2**-24, which a rounded product would lose.
        ("fma.rn.f32 %r0, 0f3F800800, 0f3F800800, 0fBF801000", 0x33800000),
        ("ex2.approx.f32 %r0, 0fC3020000", 0x00080000),  # 2**-130
        ("ex2.approx.ftz.f32 %r0, 0fC3020000", 0),
        # Above: the smallest subnormal, 2**-133, times 2**127. Below: 3 * 0.5 + 1.
        ("fma.rn.bf16x2 %r0, 0x00014040, 0x7F003F00, 0x00003F80", 0x3C804020),
        # 17/16 * 17/16 is halfway between two neighbours, and 2**-40 tips it up. Rounding twice would go down.
        ("fma.rn.bf16 %h0, 0x3F88, 0x3F88, 0x2B80; cvt.u32.u16 %r0, %h0", 0x3F91),
        ("sub.f16x2 %r0, 0x64053C00, 0x64003800", 0x45003800),  # 1029 - 1024, and 1 - 0.5
        (f"sub.rn.f32.f16 %r0, 0x4200, {ONE}", 0x40000000),
        ("cvt.rn.bf16x2.f32 %r0, 0f3F808000, 0f3F818000", 0x3F803F82),  # Ties go to the even neighbour.
        ("cvt.rz.bf16.f32 %h0, 0fBF80FFFF; cvt.u32.u16 %r0, %h0", 0xBF80),
        ("cvt.f32.f16 %r0, 0x0001", 0x33800000),
        ("cvt.rn.f16x2.e4m3x2 %r0, 0x7EB8", 0x5F00BC00),  # 448 and -1
        (f"cvt.rn.satfinite.e4m3x2.f32 %h0, 0f447A0000, {ONE}; cvt.u32.u16 %r0, %h0", 0x7E38),  # 1000 becomes 448.
        ("cvt.rn.f16x2.e2m1x2 %r0, 0xF1", 0xC6003800),  # -6 and 0.5
        ("cvt.rna.tf32.f32 %r0, 0f3F801000", 0x3F802000),
        ("cvt.rni.s32.f32 %r0, 0f40200000", 2),  # 2.5
        ("cvt.rmi.s32.f32 %r0, 0fC0200000", -3),
        ("cvt.rzi.s32.f32 %r0, 0f7F800000", 0x7FFFFFFF),
        (f"cvt.rzi.s32.f32 %r0, {NAN}", 0),
        ("cvt.rn.f32.s32 %r0, -2", 0xC0000000),
        ("st.shared.b32 [%shared], 0x80FF; ld.shared.s8 %r0, [%shared+1]", -128),
        ("mov.b32 %r0, 1; { .reg .b32 %r0; mov.b32 %r0, 2; }\n add.s32 %r0, %r0, 0", 1),
    ],
)
def test_an_instruction_gives_its_defined_value(code, expected):
    assert hex(run(f"{code}; st.global.b32 [%out], %r0;")[0, 0]) == hex(expected % 2**32)


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("shfl.sync.bfly.b32 %r0, %thread, 5, 31, -1", LANE ^ 5),
        ("shfl.sync.up.b32 %r0, %thread, 3, 0, -1", np.where(LANE < 3, LANE, LANE - 3)),
        ("shfl.sync.down.b32 %r0, %thread, 3, 31, -1", np.where(LANE > 28, LANE, LANE + 3)),
        ("shfl.sync.idx.b32 %r0, %thread, 2, 0x181F, -1", LANE // 8 * 8 + 2),
        ("redux.sync.add.s32 %r0, %thread, -1", 496),
        ("setp.lt.u32 %p0, %thread, 5; vote.sync.ballot.b32 %r0, %p0, -1", 31),
        ("elect.sync _|%p0, -1; selp.b32 %r0, 1, 0, %p0", LANE == 0),
        ("st.shared.b32 [smem], 0; atom.shared.add.u32 %r0, [smem], 2", 2 * LANE),
        ("mov.b32 %r0, 7; setp.lt.u32 %p0, %thread, 5; @!%p0 mov.b32 %r0, %thread", np.where(LANE < 5, 7, LANE)),
    ],
)
def test_lanes_work_together(code, expected):
    np.testing.assert_array_equal(run(f"{code}; st.global.b32 [%out], %r0;")[:, 0], expected)


@pytest.mark.parametrize("transposed", [False, True])
def test_ldmatrix_gives_each_lane_its_pair_and_stmatrix_puts_it_back(transposed):
    matrices = np.arange(4 * 8 * 8, dtype=np.uint16).reshape(4, 8, 8)
    form = f"sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16"
    load = f"""
        ld.global.v4.b32 {{%r0, %r1, %r2, %r3}}, [%in];
        st.shared.v4.b32 [%shared], {{%r0, %r1, %r2, %r3}};
        ldmatrix.{form} {{%r0, %r1, %r2, %r3}}, [%shared];
    """
    halves = run(load + STORE, matrices.reshape(32, 8)).view(np.uint16).reshape(32, 4, 2)
    for lane, matrix, half in np.ndindex(32, 4, 2):
        row, column = lane // 4, lane % 4 * 2 + half
        assert halves[lane, matrix, half] == (matrices.mT if transposed else matrices)[matrix, row, column]

    store = f"""
        st.shared.v4.b32 [%shared], {{0, 0, 0, 0}};
        stmatrix.{form} [%shared], {{%r0, %r1, %r2, %r3}};
        ld.shared.v4.b32 {{%r0, %r1, %r2, %r3}}, [%shared];
    """
    stored = run(load + store + STORE, matrices.reshape(32, 8))
    np.testing.assert_array_equal(stored.view(np.uint16).reshape(4, 8, 8), matrices)


def test_mma_multiplies_fragments_that_are_laid_out_as_the_isa_says():
    random = np.random.default_rng(0)
    a, b = random.integers(-8, 8, (16, 16)), random.integers(-8, 8, (16, 8))
    group, pair = LANE // 4, LANE % 4 * 2
    of_a = [a[group + 8 * (i // 2 % 2), pair + i % 2 + 8 * (i // 4)] for i in range(8)]
    of_b = [b[pair + i % 2 + 8 * (i // 2), group] for i in range(4)]
    body = f"""
        ld.global.v4.b32 {{%r4, %r5, %r6, %r7}}, [%in];
        ld.global.v2.b32 {{%r8, %r9}}, [%in+16];
        mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32
            {{%r0, %r1, %r2, %r3}}, {{%r4, %r5, %r6, %r7}}, {{%r8, %r9}}, {{{ONE}, {ONE}, {ONE}, {ONE}}};
    """
    result = run(body + STORE, np.stack(of_a + of_b + of_b, axis=1).astype(ml_dtypes.bfloat16)).view(np.float32)
    for i in range(4):
        np.testing.assert_array_equal(result[:, i], (a @ b + 1)[group + 8 * (i // 2), pair + i % 2])


def test_wgmma_reads_a_swizzled_operand_through_its_descriptor():
    random = np.random.default_rng(0)
    a, b = random.integers(-8, 8, (64, 16)), random.integers(-8, 8, (8, 64))
    thread = np.arange(128)
    group, pair = thread // 32 * 16 + thread % 32 // 4, thread % 4 * 2
    of_a = np.stack([a[group + 8 * (i // 2 % 2), pair + i % 2 + 8 * (i // 4)] for i in range(8)], axis=1)
    # Under the 128-byte swizzle, chunk `c` of row `r` lies in place `c ^ r`. Each thread stores one place.
    row, place = thread // 8 % 8, thread % 8
    of_b = b.reshape(8, 8, 8)[row, place ^ row]
    second_sixteen_columns = (1 << 62) | (1024 // 16 << 32) | (1024 + 32) // 16
    body = f"""
        ld.global.v4.b32 {{%r4, %r5, %r6, %r7}}, [%in+16];
        mad.lo.u32 %shared, %thread, 16, smem;
        st.shared.v4.b32 [%shared], {{%r4, %r5, %r6, %r7}};
        ld.global.v4.b32 {{%r4, %r5, %r6, %r7}}, [%in];
        fence.proxy.async;
        bar.sync 0;
        wgmma.fence.sync.aligned;
        wgmma.mma_async.sync.aligned.m64n8k16.f32.bf16.bf16
            {{%r0, %r1, %r2, %r3}}, {{%r4, %r5, %r6, %r7}}, {second_sixteen_columns}, 0, 1, 1, 0;
        wgmma.commit_group.sync.aligned;
        wgmma.wait_group.sync.aligned 0;
    """
    result = run(body + STORE, np.hstack([of_a, of_b]).astype(ml_dtypes.bfloat16), threads=128).view(np.float32)
    for i in range(4):
        np.testing.assert_array_equal(result[:, i], (a @ b[:, 16:32].T)[group + 8 * (i // 2), pair + i % 2])


def test_a_copy_lands_only_when_its_group_is_waited_for():
    body = """
        st.shared.v4.b32 [%shared], {1, 1, 1, 1};
        cp.async.ca.shared.global [%shared], [%in], 4;
        cp.async.ca.shared.global [%shared+4], [%in+4000], 4, 0;
        cp.async.commit_group;
        cp.async.ca.shared.global [%shared+8], [%in], 4;
        cp.async.commit_group;
        cp.async.wait_group 1;
        ld.shared.v4.b32 {%r0, %r1, %r2, %r3}, [%shared];
    """
    assert run(body + STORE, np.full((32, 4), 7, np.uint32))[0].tolist() == [7, 0, 0xFFFFFFFF, 1]

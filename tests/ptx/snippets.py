"""Runs a few lines of PTX, for the emulator's own tests."""

import numpy as np

from tests.ptx.launch import Launch
from tests.ptx.memory import GlobalMemory, poisoned

KERNEL = """
.target sm_90a
.extern .shared .align 16 .b8 smem[];
.visible .entry snippet(.param .u64 input, .param .u64 output)
{
    .reg .pred %p<4>;
    .reg .b16 %h<4>;
    .reg .b32 %r<16>, %thread, %block, %shared;
    .reg .b64 %d<4>, %in, %out;
    mov.u32 %thread, %tid.x;
    mov.u32 %block, %ctaid.x;
    mad.lo.u32 %shared, %thread, ROW_BYTES, smem;
    mad.lo.u32 %r0, %block, %ntid.x, %thread;
    ld.param.u64 %in, [input];
    ld.param.u64 %out, [output];
    mad.wide.u32 %in, %r0, ROW_BYTES, %in;
    mad.wide.u32 %out, %r0, 16, %out;
    BODY
    ret;
}
"""


def run(body: str, rows: np.ndarray | None = None, threads: int = 32, blocks: int = 1) -> np.ndarray:
    """Returns the four words that `%out` points to in each thread.

    `%in` points to the thread's own row of `rows`, and `%shared` to a row of the same size in shared memory.
    """
    rows = np.zeros((blocks * threads, 4), np.uint32) if rows is None else np.ascontiguousarray(rows)
    memory, output = GlobalMemory(), poisoned((blocks * threads, 4), np.uint32)
    arguments = [memory.add(rows, writable=False), memory.add(output, writable=True)]
    ptx = KERNEL.replace("BODY", body).replace("ROW_BYTES", str(rows[0].nbytes))
    Launch(ptx, (blocks, 1, 1), threads, threads * rows[0].nbytes, arguments).run(memory)
    return output

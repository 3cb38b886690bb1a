"""The instruction set, one family to a file. A decoder turns an instruction into the closure that runs it."""

from tests.ptx.instructions import arithmetic, barriers, bits, convert, copies, load_store, mma, tcgen05, warp, wgmma

DECODERS = {
    opcode: decoder
    for family in (arithmetic, barriers, bits, convert, copies, load_store, mma, tcgen05, warp, wgmma)
    for opcode, decoder in family.DECODERS.items()
}

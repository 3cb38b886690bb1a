from tomlm.tools.gpu.launches import Launches

THUNKS = """\
000: kCommandBuffer [source | sink]
    001: kCopy         [source       | next=002 (1)] kCopy
    002: kWhile        [prev=001 (1) | sink        ]
condition:
        003: kCustomKernel [source | sink] wrapped_compare
      body:
        004: kCustomCall [source | sink] kCustomCall
005: kAsyncStart stream=communication_stream[0]
    006: kAllReduce kAllReduce
007: kAsyncDone
000: kCommandBuffer
    008: kCublasLtMatmul kCublasLtMatmul
"""


def test_containers_are_not_launches():
    assert Launches.read(THUNKS) == Launches(total=5, graphs=2, outside_graphs=2)

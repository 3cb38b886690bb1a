"""The few operations that dominate a step.

Layers call `interface.Kernels`, which gives each call to the first implementation in `registry` that can serve it.
Each list there ends with plain XLA, the twin that the faster kernels are tested against.
"""

"""The ways in which published checkpoints pack a matrix. Each reads its tensors into a `Matrix`, exactly."""

"""Replay that never leaves the accelerator, for envs that step together.

Import `LockstepBuffer` from `relive.lockstep.torch` or `relive.lockstep.jax`. Both are thin fronts
over one algorithm of fixed-shape array operations.
"""

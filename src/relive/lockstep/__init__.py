"""Replay that never leaves the accelerator, for envs that step together.

Import `LockstepBuffer` from `relive.lockstep.torch` or `relive.lockstep.jax`. Both classes run
the same algorithm of fixed-shape array operations.
"""

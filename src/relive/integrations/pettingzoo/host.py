"""Imports PettingZoo."""

from relive.errors import needs

with needs("pettingzoo", "pettingzoo"):
    from pettingzoo import AECEnv, ParallelEnv
    from pettingzoo.utils.wrappers import BaseParallelWrapper, BaseWrapper

__all__ = ["AECEnv", "BaseParallelWrapper", "BaseWrapper", "ParallelEnv"]

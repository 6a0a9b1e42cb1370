"""Imports Gymnasium, and evens out its versions."""

from typing import TYPE_CHECKING, Any

from relive.errors import needs

with needs("gymnasium", "gymnasium"):
    import gymnasium as gym

if not hasattr(gym.vector, "AutoresetMode"):
    raise ImportError(
        f"record needs Gymnasium 1.1 or later, whose vector envs say when they reset, and this is "
        f"{gym.__version__}. Run `pip install 'gymnasium>=1.1'`, or store the steps yourself with "
        "buffer.add or buffer.add_batch, which work with any version"
    )

from gymnasium.vector import AutoresetMode, VectorEnv

if TYPE_CHECKING:
    VectorWrapper = gym.vector.VectorWrapper[Any, Any, Any, Any, Any]
else:  # the number of its type parameters depends on the version
    VectorWrapper = gym.vector.VectorWrapper

__all__ = ["AutoresetMode", "VectorEnv", "VectorWrapper", "gym"]

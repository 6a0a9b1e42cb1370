"""Small datasets in D4RL's layout."""

import h5py
import numpy as np


def flat(**changes):
    """A timeout after 3 rows, a termination after 2, and 2 rows of an unfinished episode."""
    obs = np.float32([0, 1, 2, 10, 11, 20, 21])[:, None]
    data = {
        "observations": obs,
        "actions": -obs,
        "rewards": np.arange(7.0),
        "terminals": np.arange(7) == 4,
        "timeouts": np.arange(7) == 2,
        "next_observations": obs + 1,
    }
    return {name: value for name, value in (data | changes).items() if value is not None}


def write(path, data):
    if path.suffix == ".npz":
        np.savez_compressed(path, **data)
    else:
        with h5py.File(path, "w") as file:
            file.update(data)
    return path

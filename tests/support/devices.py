"""Apart from the other helpers, since it imports torch."""

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def on_host(nest):
    if isinstance(nest, torch.Tensor):
        return nest.numpy(force=True)
    if isinstance(nest, tuple):
        return tuple(map(on_host, nest))
    return {key: on_host(nest[key]) for key in nest}

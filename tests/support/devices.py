"""Apart from the other helpers, since it imports torch."""

import contextlib

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
pretence = None  # `support.pretend_cuda` puts its record of streams and waits here


@contextlib.contextmanager
def never_waiting():
    """Fails if anything within waits for the CUDA device, whether that is real or pretend."""
    if pretence:
        pretence.waits.clear()
        yield
        if pretence.waits:
            raise RuntimeError(f"these were synchronizing operations: {pretence.waits}")
        return
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def keep_the_stream_busy():
    """Delays the current stream by some milliseconds, so that a race shows on a real device."""
    if not pretence:
        torch.cuda._sleep(20_000_000)


def on_host(nest):
    if isinstance(nest, torch.Tensor):
        return nest.numpy(force=True)
    if isinstance(nest, tuple):
        return tuple(map(on_host, nest))
    return {key: on_host(nest[key]) for key in nest}

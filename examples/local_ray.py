"""Starts Ray so that it talks to nothing outside this machine. Call it before importing Ray."""

import atexit
import os
import shutil
import sys
import tempfile
from pathlib import Path


def start_local_ray() -> None:
    if "ray" in sys.modules:
        raise RuntimeError("Ray reads these settings when it is imported, so this must come first")
    # Without this file in the home folder, Ray asks the cloud providers' metadata addresses where
    # it is, even with its statistics off.
    home = os.environ["HOME"] = tempfile.mkdtemp()
    atexit.register(shutil.rmtree, home, ignore_errors=True)
    Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    # Otherwise it replaces a loopback address by the outward one, on Linux too.
    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"

    import ray

    ray.init(
        address="local",
        num_cpus=2,
        num_gpus=0,
        include_dashboard=False,
        _node_ip_address="127.0.0.1",
        object_store_memory=200 * 2**20,
        namespace="t",
    )

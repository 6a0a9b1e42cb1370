import multiprocessing
import os

import pytest
from hypothesis import HealthCheck, Phase, settings

# The tests' arrays are tiny, so JAX spends its time compiling. This leaves XLA's own passes on.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0")

# This settles on the platform's default. An import of TorchRL would choose "spawn" for every test.
multiprocessing.get_start_method()

pytest.register_assert_rewrite("support")

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    phases=[Phase.explicit, Phase.generate],  # shrinking takes minutes: use the profile below
    suppress_health_check=list(HealthCheck),
)
settings.register_profile(
    "thorough", settings.get_profile("quick"), max_examples=1500, phases=list(Phase)
)
settings.load_profile("quick")

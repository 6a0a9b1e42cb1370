"""What a type checker tells a user about their own script."""

import inspect
import re
import subprocess
import sys

import pytest

import relive
from support.paths import ROOT

# Each line that ends in "# typo" must be reported, and no other.
SCRIPT = """
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from typing_extensions import assert_type

import relive
from relive.integrations.ray import RemoteBuffer
from relive.io import read

buffer = relive.Buffer(100, sampler=relive.Prioritized(normalize="buffer"))
on_device = relive.Buffer(100, device="cuda")
mixture = relive.Mixture({"a": (buffer, 1), "b": (RemoteBuffer(9), 1)})
batch = buffer.sample(8, n_step=3, gamma=0.9)

assert_type(batch.reward, NDArray[Any])
assert_type(batch[:2].weight, NDArray[Any])
assert_type(batch.to_torch().reward, torch.Tensor)
assert_type(on_device.sample(8).discount, torch.Tensor)
assert_type(mixture.sample_episodes(1)[0].reward, NDArray[Any])
assert_type(next(buffer.batches(8, beta=lambda: 1.0)).id, NDArray[Any])
assert_type(next(buffer.batches(8, device="cuda")).id, torch.Tensor)
assert_type(next(buffer.batches(8, transform=lambda batch: batch.size)), int)
assert_type(buffer.add(0, 0, 0, 0, False, False, log_prob=np.zeros(2)), int)
print(batch.log_prob)  # an extra can have any name


def train(source: relive.Source, batch: relive.Batch) -> None:
    source.update_priorities(batch.id, batch.reward)


train(mixture, batch)
train(relive.Archive(9), batch.to_torch())

relive.Buffer(100, frame_stacks=4)  # typo
relive.Buffer(100, sampler=relive.Prioritized)  # typo
relive.Buffer.load("file", capacty=5)  # typo
relive.Prioritized(normalize="bach")  # typo
relive.Hindsight(lambda a, d, info: 0, strategy="futur")  # typo
relive.Archive(9, compres=True)  # typo
relive.Mixture({"a": buffer})  # typo
RemoteBuffer(9, sampeler=relive.Uniform())  # typo
buffer.sample_sequences(8, 4, align="arival")  # typo
buffer.batches(8, gama=0.9)  # typo
buffer.get_episode(0, nstep=2)  # typo
mixture.sample(8, n_steps=3)  # typo
mixture.sample_padded_episodes(8, lenght=3)  # typo
batch.reward.meen()  # typo
batch.reward.cuda()  # typo
batch.to_torch().reward.astype(float)  # typo
next(buffer.batches(8)).weight.unsqueeze(1)  # typo
buffer.stats().sise  # typo
buffer.episodes().lenght  # typo
read("file", layout="lerobt")  # typo
read("file", frame_stak=4)  # typo
"""


@pytest.mark.slow
def test_every_typo_in_a_user_s_script_is_caught(tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", "--follow-imports=silent", script]
    report = subprocess.run(command, capture_output=True, text=True, cwd=ROOT, check=False).stdout
    reported = set(map(int, re.findall(r"script\.py:(\d+): error", report)))
    typos = {n for n, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# typo")}
    assert reported == typos, report


def test_every_class_in_a_public_signature_can_be_imported_from_relive():
    modules = [module for name, module in sys.modules.items() if name.startswith("relive.")]
    ours = {
        name
        for module in modules
        for name, value in vars(module).items()
        if inspect.isclass(value) and value.__module__.startswith("relive")
    }
    shown = set()
    for public in map(vars(relive).get, relive.__all__):
        members = inspect.getmembers(public) if inspect.isclass(public) else [("", public)]
        made_by_relive = public in (relive.Writer, relive.Batches, relive.Epoch, relive.Selection)
        for name, member in members:
            if not name.startswith("_") or (name == "__init__" and not made_by_relive):
                annotations = getattr(getattr(member, "fget", member), "__annotations__", {})
                shown |= set(re.findall(r"\w+", str(list(annotations.values()))))
    assert "Hindsight" in shown
    assert shown & ours <= set(relive.__all__)

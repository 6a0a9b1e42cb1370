"""Checkpoints cross between systems: `write FOLDER` on one, then `check FOLDER` on the other."""

import pickle
import shutil
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import relive
from support.archives import golden_archive, kept
from support.helpers import assert_same, folder_history, varied_buffer, varying_buffer

BUFFERS = {
    "plain": varied_buffer,
    "compressed": lambda: varied_buffer(compress=True),
    "ranked": lambda: varied_buffer(sampler=relive.RankPrioritized()),
    "text-é": varying_buffer,
}


def write(folder):
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    for name, make in BUFFERS.items():
        make().save(folder / name)
        (folder / f"{name}.pickle").write_bytes(pickle.dumps(make()))
    for ragged in (False, True):
        folder_history(folder / f"folder-{ragged}", ragged)
    golden_archive().save(folder / "archive")


def assert_equal(theirs, ours):
    """The same steps, and the same draws from here on."""
    assert_same(
        theirs.get(theirs.ids(), n_step=3, gamma=0.5), ours.get(ours.ids(), n_step=3, gamma=0.5)
    )
    assert_same(theirs.sample(64), ours.sample(64))


def check(folder):
    for name, make in BUFFERS.items():
        assert_equal(relive.Buffer.load(folder / name), make())
        assert_equal(pickle.loads((folder / f"{name}.pickle").read_bytes()), make())
    for ragged in (False, True):
        theirs = relive.Buffer.load(path := folder / f"folder-{ragged}")
        theirs.save(path, incremental=True)  # a job that resumes here goes on with their folder
        assert_equal(relive.Buffer.load(path), folder_history(folder / f"ours-{ragged}", ragged))
    assert kept(relive.Archive.load(folder / "archive")) == kept(golden_archive())
    print(f"The other system's checkpoints and pickles open on {sys.platform}.")


if __name__ == "__main__":
    {"write": write, "check": check}[sys.argv[1]](Path(sys.argv[2]))

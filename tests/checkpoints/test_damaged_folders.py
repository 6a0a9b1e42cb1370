"""Whatever a folder holds, loading it gives a sound buffer or a CheckpointError."""

import json
import re
import shutil
import tempfile
import zlib
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relive
from relive._checkpoint.folder import parts
from relive._checkpoint.folder.manifest import NAME, checksum_of
from relive._checkpoint.manifest import Manifest
from relive.cli.checkpoints import summarize_file
from support.damage import DAMAGE, NONSENSE, spoil
from support.helpers import assert_same, unless_refused
from support.paths import DATA

sound_folders = st.sampled_from(sorted(DATA.glob("folder-*")))
many = settings(max_examples=5 * settings.default.max_examples)

pytestmark = pytest.mark.filterwarnings("ignore::relive.ReliveWarning")


@contextmanager
def copy_of(sound):
    with tempfile.TemporaryDirectory() as parent:
        yield shutil.copytree(sound, Path(parent, "folder"))


def listing_of(folder):
    listing = json.loads((folder / NAME).read_text())
    del listing["checksum"]
    return listing


def relist(folder, listing):
    (folder / NAME).write_text(json.dumps(listing | {"checksum": checksum_of(listing)}))


@many
@given(sound_folders, st.data())
def test_damage_is_noticed_or_harmless(sound, data):
    with copy_of(sound) as folder:
        path = data.draw(st.sampled_from(sorted(folder.iterdir())))
        damaged = bytearray(path.read_bytes())
        places = st.integers(0, len(damaged) - 1)
        damaged[data.draw(places)] = data.draw(st.integers(0, 255))
        path.write_bytes(damaged[: data.draw(st.none() | st.none() | places)])
        loaded = None
        with unless_refused(relive.CheckpointError, f"{DAMAGE}|manifest is inconsistent|version"):
            loaded = relive.Buffer.load(folder)
    if loaded is not None:
        twin = relive.Buffer.load(sound)
        assert_same(
            loaded.get(loaded.ids(), n_step=9, gamma=1), twin.get(twin.ids(), n_step=9, gamma=1)
        )
        assert_same(loaded.sample_sequences(10, 5), twin.sample_sequences(10, 5))


def spoil_a_piece(folder, listing, data):
    """Changes a byte, and mends the checksums above it."""
    manifest = Manifest.from_document(listing["buffer"])
    entry = data.draw(
        st.sampled_from([*listing["segments"], *listing["patches"], listing["state"]])
    )
    kinds = {
        "steps": parts.segment_members,
        "patch": parts.patch_members,
        "state": parts.state_members,
    }
    members = kinds[entry[0].rpartition("-")[2]](manifest)
    content = np.fromfile(folder / entry[0], np.uint8)
    table = content[-16 * entry[3] * len(members) :].view(np.int64).reshape(-1, 2)
    number = data.draw(st.sampled_from(np.flatnonzero(table[:, 0]).tolist()))
    piece = content[table[:number, 0].sum() :][: table[number, 0]]
    piece[data.draw(st.integers(0, len(piece) - 1))] = data.draw(st.integers(0, 255))
    table[number, 1] = zlib.crc32(piece)
    entry[5] = zlib.crc32(table)
    content.tofile(folder / entry[0])


@many
@given(sound_folders, st.booleans(), st.data())
def test_nonsense_under_valid_checksums_is_refused_or_usable(sound, in_manifest, data):
    with copy_of(sound) as folder:
        listing = listing_of(folder)
        spoil(listing, data) if in_manifest else spoil_a_piece(folder, listing, data)
        relist(folder, listing)
        summary = None
        with unless_refused(relive.CheckpointError, f"{NONSENSE}|{DAMAGE}"):
            loaded = relive.Buffer.load(folder, max_uses=None)  # or spoilt counts could use all up
            loaded.get(loaded.ids(), n_step=9, gamma=1)
            loaded.sample_sequences(20, 5, cross_episodes=True)
            summary, _ = summarize_file(str(folder))
        if summary is not None:
            assert summary.returns.count == loaded.num_episodes
            loaded.save(folder, incremental=True)
            assert relive.Buffer.load(folder).ids().tolist() == loaded.ids().tolist()


@pytest.mark.parametrize(
    ("message", "change"),
    [
        ("don't hold the steps", lambda listing: listing["segments"].pop(1)),
        ("don't hold the steps", lambda listing: listing["segments"].pop()),
        (
            "no name for a checkpoint's file",
            lambda listing: listing["state"].__setitem__(0, "../a"),
        ),
        ("a stream has no name", lambda listing: listing.update(streams=1)),
        ("state's file isn't listed", lambda listing: listing.update(state=None)),
    ],
)
def test_the_error_says_what_is_wrong(message, change):
    with copy_of(DATA / "folder-1-frames") as folder:
        change(listing := listing_of(folder))
        relist(folder, listing)
        with pytest.raises(relive.CheckpointError, match=f"{re.escape(str(folder))}: .*{message}"):
            relive.Buffer.load(folder)

"""Whatever a file holds, loading it gives a sound buffer or a CheckpointError."""

import io
import json
import re
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import relive
from relive._checkpoint.reading import Checkpoint
from relive._checkpoint.saving import write_to
from relive._checkpoint.summary import Summary
from relive._checkpoint.zip_file import ZipReader
from support.damage import DAMAGE, NONSENSE, spoil
from support.helpers import assert_same, unless_refused, varied_buffer, varying_buffer
from support.paths import DATA

SOUND = [path.read_bytes() for path in sorted(DATA.glob("version-1*.relive"))]
COMPRESSED = SOUND[0]
RAGGED = (DATA / "version-2-ragged.relive").read_bytes()
POINTS = "items/obs/points"
FRAMES = "frames/obs/pixels"
many = settings(max_examples=8 * settings.default.max_examples)

pytestmark = pytest.mark.filterwarnings("ignore::relive.ReliveWarning")


def load(data):
    return relive.Buffer._restore(ZipReader(io.BytesIO(data)), {})


def members(data):
    with np.load(io.BytesIO(data)) as file:
        return dict(file) | {"manifest.json": json.loads(file["manifest.json"])}


def zipped(contents):
    """A file with valid checksums."""
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, value in contents.items():
            if name == "manifest.json":
                archive.writestr(name, json.dumps(value))
            else:
                with archive.open(f"{name}.npy", "w") as member:
                    np.save(member, value)
    return file.getvalue()


def altered(at):
    return COMPRESSED[:at] + bytes([COMPRESSED[at] ^ 4]) + COMPRESSED[at + 1 :]


def with_manifest(**changes):
    contents = members(COMPRESSED)
    return zipped(contents | {"manifest.json": contents["manifest.json"] | changes})


def with_entry(name, index, value, data=COMPRESSED):
    contents = members(data)
    contents[name][index] = value
    return zipped(contents)


def test_a_file_put_together_again_unchanged_loads():
    assert len(load(zipped(members(COMPRESSED)))) == 30


@pytest.mark.parametrize(
    ("message", "data"),
    [
        ("is empty", b""),
        ("not a relive checkpoint", b"\x80\x04 a pickle"),
        ("not a relive checkpoint", zipped({"observations": np.zeros(3)})),
        ("not a relive checkpoint", zipped({"manifest.json": {"format": "other"}})),
        ("cut short", COMPRESSED[:2]),
        ("cut short", COMPRESSED[:-30]),
        ("altered: the checksum of manifest", altered(200)),
        ("altered: the checksum of action", altered(COMPRESSED.index(b"action.npy") + 200)),
        ("version 4, and this relive reads up to 3", with_manifest(version=4)),
        ("capacity must be at most", with_manifest(capacity=10**15)),
        ("steps must be at most", with_manifest(steps=10**15)),
        (r"isn't .*\[2000000000", with_manifest(steps=2 * 10**9, capacity=2 * 10**9)),
        ("first_slot", with_manifest(first_slot=30)),
        ("sampler must be one of", with_manifest(sampler={"name": "__class__"})),
        ("stream number is out of range", with_entry("stream", 5, 4_000_000_000)),
        ("out of turn", with_entry("is_first", slice(None), True)),
        ("past its end", with_entry("terminated", slice(None), True)),
        ("writer.npy has a stream", with_entry("writer", (0, 1), 77)),
        ("priority out of range", with_entry("priority", 3, np.nan)),
        ("reward that isn't finite", with_entry("reward", 3, np.inf)),
        ("reference out of range", with_entry(f"{FRAMES}/references", 4, 10**12)),
        ("reference out of range", with_entry(f"{FRAMES}/references", 4, -1)),
        ("impossible size", with_entry(f"{FRAMES}/ends", 4, 10**12)),
        ("impossible size", with_entry(f"{POINTS}/ends", 4, 10**12, RAGGED)),
        ("impossible size", with_entry(f"{POINTS}/ends", 4, 0, RAGGED)),
        ("impossible size", with_entry(f"{POINTS}/ends", 0, 3, RAGGED)),
        ("doesn't match the frames", with_entry(f"{POINTS}/ends", -1, 8000, RAGGED)),
        ("reference out of range", with_entry(f"{POINTS}/references", 2, 99, RAGGED)),
        ("text that isn't UTF-8", with_entry("items/extras/note/data", 0, 255, RAGGED)),
        ("action.npy isn't", zipped(members(COMPRESSED) | {"action": np.full(30, None)})),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_error_says_what_is_wrong(tmp_path, monkeypatch, message, data):
    if (
        "action" not in message and "UTF" not in message
    ):  # all else is found before a store is built
        monkeypatch.delattr(relive._kernel, "Store")
    (path := tmp_path / "file").write_bytes(data)
    with pytest.raises(relive.CheckpointError, match=f"{re.escape(str(path))}: .*{message}"):
        relive.Buffer.load(path)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("uses", 2**31, "uses.* has a count out of range"),
        ("lacks_next_obs", True, "lacks_next_obs.* is set in mid-episode"),
    ],
)
def test_the_marks_are_checked(name, value, message):
    marked = (DATA / "version-3-marked.relive").read_bytes()
    with pytest.raises(relive.CheckpointError, match=message):
        load(with_entry(name, slice(None), value, marked))


def test_the_column_of_cuts_is_checked_like_the_others():
    write_to(varied_buffer()._core, file := io.BytesIO())
    sound = members(file.getvalue())
    with pytest.raises(relive.CheckpointError, match="goes on past a cut"):
        load(zipped(sound | {"is_cut": np.ones(30, bool)}))
    with pytest.raises(relive.CheckpointError, match=r"is_cut\.npy is missing"):
        load(zipped({name: sound[name] for name in sound.keys() - {"is_cut"}}))


@many
@given(st.sampled_from([*SOUND, RAGGED]), st.data())
def test_damage_is_noticed_or_harmless(sound, data):
    damaged = bytearray(sound)
    # Half of the damage goes to the table of contents, which has no checksum.
    places = st.integers(0, len(sound) - 1) | st.integers(len(sound) - 1400, len(sound) - 1)
    for at in data.draw(st.lists(places, min_size=1, max_size=3)):
        damaged[at] = data.draw(st.integers(0, 255))
    loaded = None
    with unless_refused(relive.CheckpointError, DAMAGE):
        loaded = load(damaged[: data.draw(st.none() | st.none() | places)])
    if loaded is not None:
        twin = varying_buffer() if sound == RAGGED else varied_buffer()
        assert_same(loaded.sample_sequences(20, 5), twin.sample_sequences(20, 5))


@many
@given(st.sampled_from([*SOUND, RAGGED]), st.data())
def test_nonsense_under_valid_checksums_is_refused_or_usable(sound, data):
    contents = members(sound)
    name = data.draw(st.just("manifest.json") | st.sampled_from(list(contents)))
    if name == "manifest.json":
        spoil(contents[name], data)
    else:
        raw = contents[name].reshape(-1).view(np.uint8)
        raw[data.draw(st.integers(0, len(raw) - 1))] = data.draw(st.integers(0, 255))
    summary = None
    with unless_refused(relive.CheckpointError, NONSENSE):
        loaded = load(zipped(contents))
        loaded.get(loaded.ids(), n_step=9, gamma=1)
        loaded.sample_sequences(20, 5, cross_episodes=True)
        summary = Summary(Checkpoint(ZipReader(io.BytesIO(zipped(contents)))))
    if summary is not None:
        assert summary.returns.count == loaded.num_episodes == len(loaded.episodes().length)

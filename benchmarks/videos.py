"""Cameras in videos: a read against a bare decode, and a draw against decoding at the draw."""

import argparse
import json
import os
import tempfile
import threading
from functools import partial
from pathlib import Path
from typing import Any

import av
import numpy as np
import pyarrow as pa
from pyarrow import parquet

from benchmarks.timing import at_least, at_most, race, resident_bytes, show
from relive.io import read

FPS, EPISODE, BATCH = 30, 200, 64
CAMERA = "observation.images.top"
VIDEO_PATH = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
OFFSETS = {"obs": [-1, 0], "action": range(16)}
rng = np.random.default_rng(0)


def write_dataset(folder: Path, side: int, episodes: int) -> Path:
    """Writes LeRobot's version 3 with its default encoding, and returns the video's path."""
    rows = np.arange(episodes * EPISODE)
    columns = {"episode_index": rows // EPISODE, "frame_index": rows % EPISODE}
    columns["timestamp"] = np.float32(rows % EPISODE / FPS)
    for name in ("observation.state", "action"):
        columns[name] = list(rng.random((len(rows), 7), np.float32))
    places = {"chunk_index": [0] * episodes, "file_index": [0] * episodes}
    places["from_timestamp"] = rows[::EPISODE] / FPS
    places = {f"videos/{CAMERA}/{name}": column for name, column in places.items()}
    tables = {"data": columns, "meta/episodes": places | {"episode_index": range(episodes)}}
    for name, table in tables.items():
        (folder / name / "chunk-000").mkdir(parents=True)
        parquet.write_table(pa.table(table), folder / name / "chunk-000/file-000.parquet")
    info = {"features": {CAMERA: {"dtype": "video"}}, "video_path": VIDEO_PATH}
    (folder / "meta/info.json").write_text(json.dumps(info))

    video = folder / VIDEO_PATH.format(video_key=CAMERA, chunk_index=0, file_index=0)
    video.parent.mkdir(parents=True)
    scene = rng.integers(0, 200, (side // 4, side // 4, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    with av.open(str(video), "w") as file:
        stream = file.add_stream("libsvtav1", FPS, {"g": "2", "crf": "30", "preset": "12"})
        stream.height = stream.width = side
        for row in rows:  # a camera that pans, with a little noise
            view = scene[row % side :, row // 2 % side :][:side, :side]
            pixels = view + rng.integers(0, 8, view.shape, np.uint8)
            file.mux(stream.encode(av.VideoFrame.from_ndarray(pixels)))
        file.mux(stream.encode())
    return video


def bare_decode(video: Path) -> None:
    """Makes an RGB array of each frame, with one converter for all, and keeps none."""
    converter = av.video.reformatter.VideoReformatter()
    with av.open(str(video)) as file:
        for frame in file.decode(video=0):
            converter.reformat(frame, format="rgb24").to_ndarray()


def decode_at_the_draw(file: Any, converter: Any, actions: np.ndarray) -> tuple[np.ndarray, ...]:
    """Seeks for each sample, in a file that stays open."""
    stream, rows, pictures = (
        file.streams.video[0],
        rng.integers(1, len(actions) - 16, size=BATCH),
        [],
    )
    for row in rows.tolist():
        file.seek(round((row - 1) / FPS / stream.time_base), stream=stream)
        for frame in file.decode(stream):
            if (number := round(frame.time * FPS)) >= row - 1:
                pictures.append(converter.reformat(frame, format="rgb24").to_ndarray())
            if number >= row:
                break
    return np.stack(pictures), actions[rows[:, None] + np.arange(16)]


def read_and_watch(folder: Path) -> tuple[Any, float]:
    """Returns the buffer, and the most MB that the read took beyond it."""
    before, peaks, done = resident_bytes(), [], threading.Event()

    def watch() -> None:
        while not done.wait(0.005):
            peaks.append(resident_bytes())

    threading.Thread(target=watch).start()
    buffer, _ = read(folder)
    done.set()
    return buffer, (max([*peaks, resident_bytes()]) - before - buffer.nbytes) / 1e6


def compare(folder: Path, side: int, episodes: int) -> None:
    video = write_dataset(folder, side, episodes)
    buffer, spare = read_and_watch(folder)
    times = race({"relive": partial(read, folder), "a bare decode": partial(bare_decode, video)}, 3)
    show(f"reading {len(buffer):,} frames of {side} x {side} from AV1", times)
    at_most("time against a bare decode", times["relive"] / times["a bare decode"], 1.5)
    at_most("MB beyond the buffer", spare, 300)

    actions, converter = buffer.column("action"), av.video.reformatter.VideoReformatter()
    with av.open(str(video)) as file:
        contenders = {
            "relive": partial(buffer.sample, BATCH, offsets=OFFSETS, fields=("obs", "action")),
            "seek and decode": partial(decode_at_the_draw, file, converter, actions),
        }
        times = race(contenders, rounds=5)
    show(f"{BATCH} samples with 2 frames of {side} x {side}, and 16 actions", times)
    at_least("speed against decoding at the draw", times["seek and decode"] / times["relive"], 30)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=50, help=f"of {EPISODE} frames each")
    os.environ["SVT_LOG"] = "1"  # only the encoder's errors
    for side in (96, 224):
        with tempfile.TemporaryDirectory() as scratch:
            compare(Path(scratch), side, parser.parse_args().episodes)

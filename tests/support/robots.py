"""Made-up demonstrations, in LeRobot's layout with videos."""

import json

import av
import numpy as np
import pyarrow as pa
from pyarrow import parquet

FPS = 10
CAMERA = "observation.images.top"
VIDEO_PATHS = {
    2: "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4",
    3: "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4",
}


def picture(number, size=(32, 48)):
    """Shows a number's eight bits as stripes of red, which outlast any lossy codec."""
    pixels = np.full((*size, 3), 40, np.uint8)
    pixels[..., 0] = 220 * (number >> (np.arange(size[1]) * 8 // size[1]) & 1)
    return pixels


def numbers_in(pictures):
    middles = (2 * np.arange(8) + 1) * pictures.shape[2] // 16
    return ((pictures[:, 1, middles, 0] > 110) << np.arange(8)).sum(1).tolist()


def write_video(path, numbers, codec="libx264", size=(32, 48), **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as file:
        stream = file.add_stream(codec, FPS, {"g": "8"})
        stream.height, stream.width = size
        for number in numbers:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(picture(number, size))))
        file.mux(stream.encode())
    return path


def filmed(folder, lengths, version=3, camera=CAMERA, order=None, **encoding):
    """Row i has the state i and picture i. Version 3 has two episodes in each parquet file, and
    three in each video, in the given `order`.
    """
    features = {camera: {"dtype": "video"}}
    info = {"features": features, "chunks_size": 2, "video_path": VIDEO_PATHS[version]}
    (folder / "meta/episodes/chunk-000").mkdir(parents=True)
    (folder / "meta/info.json").write_text(json.dumps(info))
    episodes = np.repeat(np.arange(len(lengths)), lengths)
    frames = np.concatenate([np.arange(length) for length in lengths])
    state = np.arange(len(episodes), dtype=np.float32)
    columns = {"observation.state": state, "action": -state, "timestamp": np.float32(frames / FPS)}
    table = pa.table(columns | {"episode_index": episodes, "frame_index": frames})
    (folder / "data/chunk-000").mkdir(parents=True)
    files = episodes // (version - 1)
    for number in np.unique(files):
        path = folder / f"data/chunk-000/file-{number:03d}.parquet"
        parquet.write_table(table.filter(files == number), path)

    videos, places = {}, []
    for at, episode in enumerate(order or range(len(lengths))):
        place = {"chunk_index": 0, "file_index": at // 3}
        name = VIDEO_PATHS[version].format(
            video_key=camera, episode_index=episode, episode_chunk=episode // 2, **place
        )
        place["from_timestamp"] = len(videos.setdefault(name, [])) / FPS
        videos[name] += np.flatnonzero(episodes == episode).tolist()
        named = {f"videos/{camera}/{key}": value for key, value in place.items()}
        places.append(named | {"episode_index": episode})
    if version == 3:
        path = folder / "meta/episodes/chunk-000/file-000.parquet"
        parquet.write_table(pa.Table.from_pylist(places), path)
    for name, numbers in videos.items():
        write_video(folder / name, numbers, **encoding)
    return folder

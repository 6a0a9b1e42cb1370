"""Finds the video frame of each row of a LeRobot dataset."""

from collections.abc import Mapping
from functools import cached_property
from itertools import pairwise
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from relive.errors import SchemaError
from relive.io.columns import Columns, plain
from relive.io.files import opened
from relive.io.markers import ignoring
from relive.io.messages import listed, within
from relive.io.options import Options
from relive.io.tables import Table
from relive.io.videos import Camera, Clip, Decoder

PLACE = ("chunk_index", "file_index", "from_timestamp")  # of an episode in version 3's videos


class Cameras:
    """The features of dtype `video`, which have no column in the parquet files."""

    def __init__(self, folder: Path, info: Mapping[str, Any], options: Options) -> None:
        self._folder, self._info, self._options = folder, info, options
        features = info.get("features", {})
        videos = [name for name, feature in features.items() if feature.get("dtype") == "video"]
        keys = Columns(dict.fromkeys(videos), options, {"obs": videos})
        wanted = {plain(name) for name in (*keys.candidates("obs"), *options.extras)}
        self.names = [name for name in videos if plain(name) in wanted]
        left_out = [name for name in videos if name not in self.names]
        self.notes = [f"keys leaves out the cameras {listed(left_out)}"] if left_out else []
        self._decoders = {name: Decoder(folder, options.image_size) for name in self.names}

    def added_to(self, tree: Mapping[str, Any]) -> Mapping[str, Any]:
        """Adds a column for each camera to a file's table."""
        if not self.names:
            return tree
        cameras = {name: self._camera(name, tree) for name in self.names}
        names = list(dict.fromkeys([*tree, *cameras]))
        return Table(names, lambda at: cameras.get(names[at]) or tree[names[at]])

    def close(self) -> None:
        for decoder in self._decoders.values():
            decoder.close()

    def _camera(self, name: str, tree: Mapping[str, Any]) -> Camera:
        try:
            details = self._info["features"][name]
            details = details.get("info") or details.get("video_info") or {}
            if details.get("video.is_depth_map") or details.get("is_depth_map"):
                raise ValueError("relive can't turn a video of depths back into distances")
            columns = Columns(tree, self._options)
            episodes = columns.take("episode_index").per_row()
            times = columns.take("timestamp").per_row().astype(np.float64)
            clips, starts = [], np.flatnonzero(np.diff(episodes)) + 1
            for start, stop in pairwise([0, *starts, len(episodes)]):
                file, offset = self._place(name, int(episodes[start]))
                clips.append(Clip(file, offset + times[start:stop]))
            return Camera(self._decoders[name], clips)
        except ValueError as error:
            how = f"take {name!r} out of keys= and extras="
            if "obs" not in self._options.keys and name not in self._options.extras:
                how = f"pass {ignoring(name, Columns(tree, self._options))}"
            raise ValueError(f"{error}. To do without this camera, {how}") from error.__cause__

    def _place(self, name: str, episode: int) -> tuple[str, float]:
        """Returns the file with an episode's frames, and the time of its first frame."""
        if not isinstance(pattern := self._info.get("video_path"), str):
            raise SchemaError(f"{name} is in videos, and meta/info.json has no video_path")
        chunk = episode // (self._info.get("chunks_size") or 1000)
        fields, offset = {"episode_index": episode, "episode_chunk": chunk}, 0.0
        if "{file_index" in pattern:  # version 3 joins episodes
            if (name, episode) not in self._places:
                raise SchemaError(f"meta/episodes doesn't say where episode {episode} of {name} is")
            chunk, number, offset = self._places[name, episode]
            fields = {"chunk_index": int(chunk), "file_index": int(number)}
        try:
            file = pattern.format(video_key=name, **fields)
        except (LookupError, AttributeError, ValueError):
            raise SchemaError(
                f"meta/info.json: {pattern!r} is no video_path of LeRobot's"
            ) from None
        if PurePath(file).anchor or ".." in PurePath(file).parts:
            raise SchemaError(f"meta/info.json: {file} is outside the dataset's folder")
        return file, offset

    @cached_property
    def _places(self) -> dict[tuple[str, int], list[Any]]:
        """Reads `PLACE` for each camera and episode."""
        places = {}
        for file in self._folder.glob("meta/episodes/**/[!.]*.parquet"):
            with within(file.relative_to(self._folder).as_posix()), opened(file) as tree:
                columns = Columns(tree, self._options)
                for name in self.names:
                    if f"videos/{name}/{PLACE[0]}" in tree:
                        wanted = ["episode_index", *(f"videos/{name}/{part}" for part in PLACE)]
                        values = [columns.take(column).per_row().tolist() for column in wanted]
                        for episode, *place in zip(*values, strict=True):
                            places[name, episode] = place
        return places

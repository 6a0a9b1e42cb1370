"""Cameras whose frames are in video files. PyAV does the decoding."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from relive._util.casting import Array
from relive.errors import needs
from relive.io.files import kind_of
from relive.io.messages import within

TOLERANCE = 1e-4  # seconds between a row's time and its frame's, as in LeRobot
LONGEST_SKIP = 10.0  # seconds. A frame that is further ahead is reached by a seek
# A playlist is no video, and could name other files or addresses.
OPENING = {"format_whitelist": "mov,mp4,matroska,webm,avi"}


class Header(NamedTuple):
    size: tuple[int, int]  # height and width
    end: float  # seconds


class Decoder:
    """Gives one camera's frames. While they are asked for in order, each is decoded once."""

    def __init__(self, folder: Path, size: tuple[int, int] | None) -> None:
        with needs("av", "video"):
            from av.video.reformatter import VideoReformatter
        self._folder, self._size = folder, size
        self._converter = VideoReformatter()  # or each frame would set up its own
        self._headers: dict[str, Header] = {}
        self._file, self._container = "", None
        self._frames: Iterator[Any] = iter(())
        self._frame: Any = None  # the one decoded last

    def check(self, file: str, last_time: float) -> tuple[int, int]:
        """Refuses a file that is missing or too short. Returns the size of the pictures."""
        with _reading(file):
            if file not in self._headers:
                with self._open(file) as container:
                    self._headers[file] = _header(container)
            header, (first_file, first) = self._headers[file], next(iter(self._headers.items()))
            if last_time > header.end + TOLERANCE:
                raise ValueError(
                    f"this video is too short: it ends at {header.end:.3f} s, and a row needs the "
                    f"frame at {last_time:.3f} s"
                )
            if header.size != first.size and not self._size:
                raise ValueError(
                    f"its pictures are {header.size}, and those of {first_file} are {first.size}. "
                    f"Pass image_size={first.size}"
                )
        return self._size or first.size

    def read(self, file: str, times: Array, pictures: Array) -> None:
        """Fills `pictures` with the RGB frames at these times."""
        height, width = pictures.shape[1:3]
        with _reading(file):
            for row, time in enumerate(times.tolist()):
                frame = self._frame_at(file, time)
                rgb = self._converter.reformat(frame, width, height, "rgb24")
                pictures[row] = rgb.to_ndarray()

    def close(self) -> None:
        if self._container is not None:
            self._container.close()
        self._file, self._container, self._frames, self._frame = "", None, iter(()), None

    def _frame_at(self, file: str, time: float) -> Any:
        tolerance = TOLERANCE + time * 2**-24  # a row's time has been rounded to a float32
        is_near = self._frame and -tolerance <= time - self._frame.time <= LONGEST_SKIP
        if file != self._file or not is_near:
            self._start(file, time + tolerance)
        while self._frame is None or self._frame.time < time - tolerance:
            self._frame = next(self._frames, None)
            if self._frame is None:
                raise ValueError(f"this video is too short: it has no frame at {time:.3f} s")
            if self._frame.is_corrupt or self._frame.time is None:
                raise ValueError(f"this video is damaged near {time:.3f} s")
        if self._frame.time > time + tolerance:
            raise ValueError(
                f"this video has no frame at {time:.4f} s: the next is at {self._frame.time:.4f} s"
            )
        return self._frame

    def _start(self, file: str, time: float) -> None:
        """Starts to decode at a key frame that isn't after this time."""
        self.close()
        container = self._container = self._open(file)
        stream = container.streams.video[0]
        if time > LONGEST_SKIP:
            # A seek goes by the order of decoding, which may run some frames ahead.
            container.seek(int((time - 1) / stream.time_base), stream=stream)
        self._file, self._frames = file, container.decode(stream)

    def _open(self, file: str) -> Any:
        import av

        if not (path := self._folder.absolute() / file).is_file():
            raise ValueError("this video is missing")
        if kind_of(path) == "LFS":
            raise ValueError("this is a Git LFS pointer, and not the video: run `git lfs pull`")
        return av.open(str(path), container_options=OPENING)


class Clip(NamedTuple):
    """The frames of consecutive rows."""

    file: str
    times: Array  # seconds


class Camera:
    """A column of pictures, made of clips end to end."""

    dtype = np.dtype(np.uint8)

    def __init__(self, decoder: Decoder, clips: Sequence[Clip]) -> None:
        sizes = [decoder.check(clip.file, clip.times.max()) for clip in clips]
        self._decoder, self._clips = decoder, clips
        self._starts = np.cumsum([0, *(len(clip.times) for clip in clips)])
        self.shape = (int(self._starts[-1]), *sizes[0], 3)

    def __getitem__(self, rows: slice) -> Array:
        start, stop, _ = rows.indices(self.shape[0])
        pictures, row = np.empty((stop - start, *self.shape[1:]), self.dtype), start
        while row < stop:
            number = int(self._starts.searchsorted(row, "right")) - 1
            clip, first = self._clips[number], self._starts[number]
            times = clip.times[row - first : stop - first]
            self._decoder.read(clip.file, times, pictures[row - start :])
            row += len(times)
        return pictures


def _header(container: Any) -> Header:
    if not container.streams.video or not (stream := container.streams.video[0]).codec_context:
        raise ValueError("this file has no video that PyAV can decode")
    if not stream.height:
        raise ValueError("this video is damaged, or was cut short")
    end = (
        ((stream.start_time or 0) + stream.duration) * stream.time_base if stream.duration else None
    )
    return Header((stream.height, stream.width), float(end or "inf"))


@contextmanager
def _reading(file: str) -> Iterator[None]:
    import av

    with within(file):
        try:
            yield
        except av.FFmpegError as error:
            raise ValueError(
                f"this video is damaged, or was cut short: {error.strerror}"
            ) from error

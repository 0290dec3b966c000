"""Take frames from the whole length of a video. Only they and what they need are decoded."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import chain, dropwhile, groupby, islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from PIL import Image

from quantkit.data.images import Frame
from quantkit.errors import IMAGE_PIXELS, VIDEO_BYTES, QuantkitError
from quantkit.files.paths import file_errors

if TYPE_CHECKING:
    from av import Packet, VideoFrame
    from av.container import InputContainer

SUFFIXES = {".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".ts", ".mts", ".flv"}
# FFmpeg's names for these. Some of its other formats are playlists, which open further files.
FORMATS = "mov,matroska,avi,mpegts,flv"
FIX = "Replace it, or remove it from the list."

# A key frame is decoded alone. Another frame needs all since the last key frame, often a hundred.
ENOUGH_KEY_FRAMES = 64
MISSING_SECONDS = 0.5  # A whole video may end this much before the time that it states.


@dataclass
class _Group:
    """A key frame, and the frames up to the next one."""

    number: int  # of the key frame
    time: int | None  # The key frame is known by this,
    seek_time: int  # and a seek to this time lands on it, or before it.
    size: int = 0


def spread_frames(path: Path, count: int) -> Iterator[Frame]:
    """Yield up to `count` frames at even distances, or the key frames that are nearest to them."""
    with _opened(path) as video:
        groups = _groups(video)
    starts, total = [group.number for group in groups], groups[-1].number + groups[-1].size
    if total <= count:
        yield from first_frames(path, count)
        return
    numbers = [(2 * index + 1) * total // (2 * count) for index in range(count)]
    keys = {min(starts, key=lambda start: abs(start - number)) for number in numbers}
    if len(starts) > 1 and len(keys) >= min(count, ENOUGH_KEY_FRAMES):
        numbers = sorted(keys)
    found = 0
    with _opened(path) as video:
        for index, wanted in groupby(numbers, lambda number: bisect_right(starts, number) - 1):
            for frame in _of_group(video, groups[index], list(wanted)):
                found += 1
                yield frame
    if found < len(numbers) / 2:  # A few may lack, as a decoder drops what it cannot complete.
        raise QuantkitError(f"only {found} of {len(numbers)} frames could be decoded. {FIX}")


def first_frames(path: Path, count: int) -> Iterator[Frame]:
    """Yield up to `count` frames in a row, for a model that has a state."""
    with _opened(path) as video:
        _groups(video)  # It finds a file that is cut off.
    with _opened(path) as video:
        frames = video.decode(video=0)
        if not (first := next(frames, None)):
            raise QuantkitError(f"no frame of it can be decoded. {FIX}")
        for number, frame in enumerate(islice(chain([first], frames), count)):
            yield Frame(number, _upright(frame))


def _groups(video: "InputContainer") -> list[_Group]:
    """Read the packets without decoding them. Headers often lack the frames' count, or err."""
    stream, groups, end = video.streams.video[0], list[_Group](), 0.0
    for packet in video.demux():
        if not packet.size:
            continue
        time = _time(packet) or 0
        end = max(end, float((time + (packet.duration or 0)) * (packet.time_base or 0)))
        if packet.stream is not stream:
            continue
        if packet.is_corrupt:
            raise QuantkitError(f"it is damaged or cut off at {end:.1f} seconds. {FIX}")
        if packet.is_keyframe:
            number = groups[-1].number + groups[-1].size if groups else 0
            groups.append(_Group(number, _time(packet), time if packet.dts is None else packet.dts))
        if groups:  # A stream may begin with frames whose key frame was not recorded.
            groups[-1].size += 1
    if not groups:
        raise QuantkitError(f"it holds no frames. {FIX}")
    stated = max((video.duration or 0) / 1e6, _stated_by_avi(video))
    one_frame = end / sum(group.size for group in groups)  # The last may not state how long it is.
    if end + one_frame + MISSING_SECONDS < stated:
        raise QuantkitError(f"it is cut off after {end:.1f} of {stated:.1f} seconds. {FIX}")
    return groups


def _stated_by_avi(video: "InputContainer") -> float:
    """FFmpeg shortens the duration of an AVI that is cut off, but keeps its count of frames."""
    stream = video.streams.video[0]
    return float(stream.frames * (stream.time_base or 0)) if video.format.name == "avi" else 0


def _of_group(video: "InputContainer", group: _Group, numbers: Sequence[int]) -> Iterator[Frame]:
    stream = video.streams.video[0]
    video.seek(group.seek_time, stream=stream)
    packets = dropwhile(lambda packet: _time(packet) != group.time, video.demux(stream))
    frames = chain.from_iterable(map(stream.decode, packets))
    for number, frame in zip(range(group.number, numbers[-1] + 1), frames, strict=False):
        if number in numbers:
            yield Frame(number, _upright(frame))


def _time(packet: "Packet[Any]") -> int | None:
    return packet.dts if packet.pts is None else packet.pts


def _upright(frame: "VideoFrame") -> Image.Image:
    if frame.is_corrupt:
        raise QuantkitError(f"a frame of it is damaged. {FIX}")
    IMAGE_PIXELS.check(frame.width * frame.height)
    return Image.fromarray(frame.to_ndarray(format="rgb24")).rotate(frame.rotation, expand=True)


@contextmanager
def _opened(path: Path) -> Iterator["InputContainer"]:
    try:
        import av
    except ImportError as error:
        raise QuantkitError(
            "a video needs PyAV. Run `pip install av`, or give its frames as images."
        ) from error

    with file_errors():
        VIDEO_BYTES.check(path.stat().st_size)
    options = {"format_whitelist": FORMATS}
    try:
        with av.open(str(path.absolute()), options=options, metadata_errors="ignore") as video:
            if not video.streams.video or not video.streams.video[0].codec_context:
                raise QuantkitError(f"it is damaged, or holds no video that can be decoded. {FIX}")
            yield video
    except av.FFmpegError as error:
        raise QuantkitError(f"it is damaged, or no video: {error.strerror}. {FIX}") from error

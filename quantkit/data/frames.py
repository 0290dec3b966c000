"""Save the frames of videos and animations, and the pages of TIFFs, as temporary images.

A sample is loaded several times, and a frame may need a hundred others to be decoded each time.
"""

import logging
import math
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from quantkit.data import images, videos
from quantkit.data.inputs import Input
from quantkit.data.kinds import suffix
from quantkit.data.sample import Sample
from quantkit.errors import QuantkitError
from quantkit.files.folders import writing_in
from quantkit.formatting import count_text, progress

# Of all videos together. It does not follow --max-samples, so that each command sees the same.
VIDEO_FRAMES = 256

log = logging.getLogger(__name__)


class FrameSaver:
    """Turns those of a dataset's `files` that hold several pictures into a sample for each."""

    def __init__(
        self, files: Sequence[Path], inputs: Sequence[Input], scratch: Path, in_sequence: bool
    ) -> None:
        self._scratch, self._in_sequence = scratch, in_sequence
        others = [file for file in files if not is_video(file)]
        self._per_video = math.ceil(VIDEO_FRAMES / max(len(files) - len(others), 1))
        # Among single images, an animation counts as one more. Labels in order depend on that.
        counts = (_picture_count(file, inputs[0]) for file in others if len(inputs) == 1)
        readable = filter(None, counts)
        self._takes_all_pictures = next(readable, 1) > 1 and 1 not in readable

    def splits(self, sample: Sample) -> bool:
        parts = [part for part in sample.parts if part.is_image]
        has_video = any(is_video(part.file) for part in parts)
        if has_video and len(sample.parts) > 1:
            raise QuantkitError(
                f"a video feeds one input, but the model has {len(sample.parts)}. Name its states "
                "with --feedback, or save the frames as images."
            )
        return has_video or (self._takes_all_pictures and bool(parts))

    def split(self, sample: Sample) -> Iterator[Sample]:
        [part] = sample.parts
        part.shape()  # An input that takes no images is refused before the slow work.
        with writing_in(self._scratch):
            folder = Path(tempfile.mkdtemp(prefix="frames-", dir=self._scratch))
        frames = progress(self._frames(part.file, part.model_input), "Decoding", None, "frame")
        for row, frame in enumerate(frames):
            file = folder / f"{row}.png"
            with writing_in(self._scratch):
                frame.image.save(file, compress_level=1, icc_profile=None)
            yield replace(
                sample,
                name=f"{sample.name}[{frame.number}]",
                short_name=f"{sample.short_name}[{frame.number}]",
                parts=[replace(part, location=str(file))],
                row=row,
                origin=part.location,
            )

    def _frames(self, file: Path, model_input: Input) -> Iterator[images.Frame]:
        if not is_video(file):
            if not model_input.options.white_level:
                images.check_white_level([file])
            return images.all_pictures(file, model_input)
        if self._in_sequence:
            return videos.first_frames(file, VIDEO_FRAMES)
        return videos.spread_frames(file, self._per_video)


def is_video(file: Path) -> bool:
    return suffix(file) in videos.SUFFIXES


def warn_of_animations(samples: Iterable[Sample]) -> None:
    parts = (part for sample in samples if not sample.origin for part in sample.parts)
    found = [part.file for part in parts if part.is_image and images.is_animation(part.file)]
    if found:
        log.warning(
            "Only the first frame is taken of %s, such as %s. A dataset without single images "
            "gives all frames.",
            *(count_text(len(found), "animation"), found[0]),
        )


def _picture_count(file: Path, model_input: Input) -> int:
    """Return 0 for a damaged file, which is reported later, with its place in the list."""
    if suffix(file) not in images.SUFFIXES or model_input.options.preprocess:
        return 1
    with suppress(QuantkitError):
        return images.picture_count(file, model_input)
    return 0

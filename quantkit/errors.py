"""Bad input: its exception, and the limits on the size of inputs."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from difflib import get_close_matches


class QuantkitError(Exception):
    """The input or the usage is wrong. The message states the location, the cause and the fix."""


@contextmanager
def located(location: object) -> Iterator[None]:
    """Put `location` in front of the message of any QuantkitError raised inside the block."""
    try:
        yield
    except QuantkitError as error:
        raise QuantkitError(f"{location}: {error}") from error


def suggestion(word: str, known: Iterable[str]) -> str:
    """Return a "Did you mean" hint for a misspelled name, or "" if no known name is similar."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""


@dataclass(frozen=True)
class Capacity:
    """An upper limit, with its unit and the fix to suggest when it is exceeded."""

    maximum: int
    unit: str
    fix: str

    def check(self, count: int, subject: str = "it") -> None:
        if count > self.maximum:
            raise QuantkitError(
                f"{subject} has more than {self.maximum:,} {self.unit}, the limit. {self.fix}"
            )


# The manual's page on limits explains each.
IMAGE_PIXELS = Capacity(160_000_000, "pixels", "Shrink or crop it.")
NPZ_BYTES = Capacity(4 * 2**30, "bytes when unpacked", "Split it, or save .npy files.")
NPZ_ARRAYS = Capacity(10_000, "arrays", "Save one array for each input.")
AUDIO_SECONDS = Capacity(24 * 3600, "seconds of sound", "Cut it.")
AUDIO_RATE = Capacity(768_000, "samples a second", "Resample it.")
AUDIO_CHANNELS = Capacity(64, "channels", "Save the one that the model hears.")
AUDIO_CLIP = Capacity(2**24, "samples", "Calibrate at a shorter length.")
AUDIO_VALUES = Capacity(2**26, "values in its frames", "Calibrate at a shorter length.")
VIDEO_BYTES = Capacity(16 * 2**30, "bytes", "Cut it, or give some of its frames as images.")
PAGES = Capacity(10_000, "pages or frames", "A few hundred varied ones are enough.")
SAMPLES = Capacity(1_000_000, "samples", "A few hundred varied ones are enough.")
TEXT_BYTES = Capacity(512 * 2**20, "bytes", "Check the path, or shorten the file.")
YAML_CHARACTERS = Capacity(1_000_000, "characters", "List the images in a .txt file.")
LINES = Capacity(2 * SAMPLES.maximum, "lines", "Shorten it.")
GRAPH_NESTING = Capacity(24, "levels of If, Loop or functions", "Export a flatter graph.")
GRAPH_NODES = Capacity(200_000, "nodes", "Split the model, or keep its loops as Loop.")

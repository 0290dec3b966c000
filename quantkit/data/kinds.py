"""The kinds of sample files, and which of them count where several lie together."""

from collections.abc import Collection, Sequence
from pathlib import PurePath

from quantkit.data import array_files, images, recordings, videos
from quantkit.data.inputs import Input

Kinds = Sequence[Collection[str]]  # each by its suffixes; an empty one takes any file

IMAGES_AND_ARRAYS = images.SUFFIXES | array_files.SUFFIXES
SUFFIXES = IMAGES_AND_ARRAYS | videos.SUFFIXES | recordings.SUFFIXES

# Only the first kind that is there counts, so a video among photos is left out.
USUAL: Kinds = (IMAGES_AND_ARRAYS, videos.SUFFIXES, recordings.SUFFIXES)
FOR_AUDIO: Kinds = (recordings.SUFFIXES, array_files.SUFFIXES, SUFFIXES)
ANY: Kinds = ((),)


def kinds_for(inputs: Sequence[Input]) -> Kinds:
    """Return the kinds that count for these inputs. The user's function may read any other."""
    if any(each.options.preprocess for each in inputs):
        return (*USUAL, *ANY)
    return FOR_AUDIO if any(each.options.audio for each in inputs) else USUAL


def suffix(name: str | PurePath) -> str:
    return (PurePath(name) if isinstance(name, str) else name).suffix.lower()


def first_kind(names: Sequence[str | PurePath], kinds: Kinds = USUAL) -> list[int]:
    """Return the indices of the names of the first kind that is among them."""
    suffixes = list(map(suffix, names))
    found = ([i for i, each in enumerate(suffixes) if each in kind or not kind] for kind in kinds)
    return next(filter(None, found), [])

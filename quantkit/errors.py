"""The exception for bad input, and helpers that build its message."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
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

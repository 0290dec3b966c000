"""The error that bad input raises."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches


class QuantkitError(Exception):
    """Bad input or usage. The message gives the place, the cause and the fix."""


@contextmanager
def located(place: object) -> Iterator[None]:
    """Put `place` in front of the message of any QuantkitError raised inside."""
    try:
        yield
    except QuantkitError as error:
        raise QuantkitError(f"{place}: {error}") from error


def suggestion(word: str, known: Iterable[str]) -> str:
    """A hint to append to a message about a misspelt name; empty if nothing is close."""
    close = get_close_matches(word, list(known), n=1)
    return f" Did you mean {close[0]!r}?" if close else ""

"""Join the C files that a model needs into one, without the branches that it does not need."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

SOURCES = Path(__file__).with_name("c")
DEFINED = re.compile(r"^#define (QUANTKIT_\w+)", re.MULTILINE)
INCLUDED = re.compile(r'#include "(?!deploy\.h)(.+)"')


def joined(name: str, header: str, generated: Mapping[str, str] | None = None) -> str:
    """Return a file of `c/` with all that it includes, each once.

    `#ifdef` and `#ifndef` are decided by the macros of `header`, and of the `generated` files.
    `#if` is left to the compiler.
    """
    generated = generated or {}
    defined = {name for text in (header, *generated.values()) for name in DEFINED.findall(text)}
    seen = set()

    def pieces(file: str) -> Iterator[str]:
        if file in seen:
            return
        seen.add(file)
        if file in generated:
            yield generated[file]
            return
        for line in _needed_lines((SOURCES / file).read_text(encoding="ascii"), defined):
            included = INCLUDED.fullmatch(line)
            if included:
                yield from ("", *pieces(included[1]))
            else:
                yield line

    return re.sub(r"\n{3,}", "\n\n", "\n".join(pieces(name))).strip()


def _needed_lines(text: str, defined: set[str]) -> Iterator[str]:
    branches: list[bool | None] = []  # None is a condition for the compiler.
    for line in text.splitlines():
        directive, _, macro = line.partition(" ")
        if directive in ("#ifdef", "#ifndef"):
            branches.append((macro in defined) == (directive == "#ifdef"))
            continue
        if directive in ("#else", "#endif") and branches[-1] is not None:
            was_taken = branches.pop()
            branches += [not was_taken] if directive == "#else" else []
            continue
        if directive == "#if":
            branches.append(None)
        if False not in branches:
            yield line
        if directive == "#endif":
            branches.pop()

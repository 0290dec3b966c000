"""Recorded speech with transcripts: the telephone prompts of Asterisk, read by Allison Smith.

Needs Debian's asterisk-core-sounds-en and asterisk-core-sounds-en-g722 (CC BY-SA 3.0).
"""

import gzip
import re
import sys
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np

TRANSCRIPTS = Path("/usr/share/doc/asterisk-core-sounds-en/core-sounds-en.txt.gz")
SOUNDS = Path("/usr/share/asterisk/sounds/en_US_f_Allison")
RATE = 16000
FEWEST_WORDS = 5
PAUSE = np.zeros(RATE // 4, np.int16)
# Remarks in brackets, and signs or numbers that can be read aloud in several ways.
UNCLEAR = re.compile(r"[][()<>*#@/]|\d\d")


class Speech(NamedTuple):
    sound: np.ndarray
    text: str


def prompts():
    """Yield the sentences in the order of their names, which keeps similar ones together."""
    if not (TRANSCRIPTS.is_file() and any(SOUNDS.glob("*.g722"))):
        sys.exit(__doc__)
    for line in sorted(gzip.decompress(TRANSCRIPTS.read_bytes()).decode().splitlines()):
        name, _, text = line.partition(": ")
        path = SOUNDS / f"{name}.g722"
        if len(text.split()) >= FEWEST_WORDS and not UNCLEAR.search(text) and path.is_file():
            with av.open(path, format="g722") as file:
                sound = np.concatenate([frame.to_ndarray()[0] for frame in file.decode(audio=0)])
            yield Speech(sound, text)


def clips(seconds):
    """Join the prompts into clips of at most this length. Longer prompts are left out."""
    joined, texts = [], set()
    for sound, text in prompts():
        if len(sound) > seconds * RATE or text in texts:
            continue
        texts.add(text)
        if joined and len(joined[-1].sound) + len(PAUSE) + len(sound) <= seconds * RATE:
            last = joined.pop()
            sound, text = np.concatenate([last.sound, PAUSE, sound]), f"{last.text} {text}"
        joined.append(Speech(sound, text))
    return joined

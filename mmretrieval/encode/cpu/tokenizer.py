"""A checkpoint's tokenizer without its library, and quick to start."""

import html
import json
import sqlite3
import string
import weakref
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import tokenizers

from mmretrieval.files import sqlite_uri

FULL_FILE = "tokenizer.json"
SETTINGS_FILE = "settings.json"
VOCABULARY_FILE = "vocabulary.sqlite"

_SHORT = 300
"""Up to this many characters, building a tokenizer for just these texts takes about a millisecond."""
_SMALL_FILE = 8_000_000
_NO_PUNCTUATION = str.maketrans("", "", string.punctuation)


def _repair(text: str) -> str:
    if text.isascii() and text.isprintable() and "&" not in text:
        return text  # Nothing to repair, and ftfy is slow to import.
    import ftfy

    return html.unescape(html.unescape(ftfy.fix_text(text)))


CLEANING: dict[str, Callable[[str], str]] = {
    "repair": _repair,
    "underscores": lambda text: text.replace("_", " "),
    "punctuation": lambda text: text.translate(_NO_PUNCTUATION),
    "spaces": lambda text: " ".join(text.split()),
    "lower": str.lower,
}


class Tokenizer:
    """Loading SigLIP 2's 256,000 tokens takes over a second, far longer than a search.

    Byte-pair encoding only ever forms tokens that are substrings of its input. So for short texts, a tokenizer that
    knows just those tokens, looked up in SQLite, gives the very same result.
    """

    def __init__(self, folder: Path) -> None:
        self._settings = json.loads((folder / SETTINGS_FILE).read_bytes())
        # Opened now, so that a running server outlives a cleaning of the cache.
        self._full_file = np.memmap(folder / FULL_FILE, mode="r")
        if self._settings["skeleton"]:
            uri = sqlite_uri(folder / VOCABULARY_FILE, "immutable=1")
            self._vocabulary = sqlite3.connect(uri, uri=True, check_same_thread=False, cached_statements=0)
            weakref.finalize(self, self._vocabulary.close)

    def __call__(self, texts: Sequence[str]) -> np.ndarray:
        for step in self._settings["cleaning"]:
            texts = [CLEANING[step](text) for text in texts]
        tokenizer = self._just_for(texts) or self._full
        return np.array([tokenizer.encode(text).ids for text in texts], dtype=np.int64)

    def settle(self, *, always: bool = False) -> None:
        """Loads the whole vocabulary if that is quick. It saves each later text a few milliseconds."""
        if always or len(self._full_file) < _SMALL_FILE:
            _ = self._full

    def lengths(self, tokens: np.ndarray) -> np.ndarray:
        """The number of tokens in each row, up to and including its first end token."""
        return (tokens == self._settings["end_token"]).argmax(axis=1) + 1

    @cached_property
    def _full(self) -> tokenizers.Tokenizer:
        return tokenizers.Tokenizer.from_buffer(self._full_file.tobytes())

    @cached_property
    def _bare(self) -> tokenizers.Tokenizer:
        return self._with({}, [])

    def _just_for(self, texts: Sequence[str]) -> tokenizers.Tokenizer | None:
        skeleton = self._settings["skeleton"]
        if not skeleton or "_full" in vars(self) or sum(map(len, texts)) > _SHORT:
            return None
        if any(added["content"] in text for added in skeleton["added_tokens"] for text in texts):
            return None  # It would split the text before the pieces below are made.
        suffixes = {"", skeleton["model"]["end_of_word_suffix"] or ""}
        substrings = {
            piece[start:stop] + suffix
            for text in texts
            for piece in self._pieces(text)
            for start in range(len(piece))
            for stop in range(start + 1, min(len(piece), start + self._settings["longest_token"]) + 1)
            for suffix in suffixes
        }
        query = "SELECT * FROM vocabulary WHERE token IN (SELECT value FROM json_each(?))"
        rows = self._vocabulary.execute(query, [json.dumps(list(substrings))]).fetchall()
        merges = sorted(merge for _, _, merges in rows for merge in json.loads(merges))
        return self._with({token: number for token, number, _ in rows}, [pair for _, *pair in merges])

    def _pieces(self, text: str) -> list[str]:
        normalizer, splitter = self._bare.normalizer, self._bare.pre_tokenizer
        text = normalizer.normalize_str(text) if normalizer else text
        return [piece for piece, _ in splitter.pre_tokenize_str(text)] if splitter else [text]

    def _with(self, vocabulary: dict[str, int], merges: list[Any]) -> tokenizers.Tokenizer:
        skeleton = self._settings["skeleton"]
        model = {**skeleton["model"], "vocab": skeleton["model"]["vocab"] | vocabulary, "merges": merges}
        return tokenizers.Tokenizer.from_str(json.dumps({**skeleton, "model": model}))

"""The bytes that each of a tokenizer's tokens adds to a text."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any
from weakref import WeakKeyDictionary

from kcompile_runtime.errors import InputError, UnsupportedError, listing

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level tokenizers name the bytes that do not print by the characters from U+0100 up.
_UNPRINTED = [*range(33), *range(127, 161), 173]
_NAMED_BYTES = {256 + at: byte for at, byte in enumerate(_UNPRINTED)}

_known: WeakKeyDictionary[Any, tuple[int, dict[bytes, list[int]]]] = WeakKeyDictionary()


class UsableTokens:
    """The tokens that can occur in texts over the characters of `alphabet`.

    `by_start` has each start of such a token, with the tokens that are just those bytes. Whichever
    of them has begun a text, the rest of it can be spelled, with tokens up to `last_needed`.
    """

    def __init__(self, tokenizer: Any, alphabet: str) -> None:
        if not hasattr(tokenizer, "batch_decode"):
            raise InputError(f"expected a transformers tokenizer, not {type(tokenizer).__name__}")
        if _known.get(tokenizer, (None,))[0] != len(tokenizer):
            by_text: dict[bytes, list[int]] = {}
            for token, text in _token_bytes(tokenizer):
                by_text.setdefault(text, []).append(token)
            _known[tokenizer] = len(tokenizer), by_text
        by_text, needed = _known[tokenizer][1], bytes(set(alphabet.encode()))
        usable = {text: ids for text, ids in by_text.items() if not text.translate(None, needed)}
        letters = [bytes([byte]) for byte in needed]
        if not all(letter in usable for letter in letters):
            letters = [letter.encode() for letter in set(alphabet)]
            # A part of a character might have no token for its rest.
            usable = {text: ids for text, ids in usable.items() if _is_whole(text)}
            if missing := sorted(each for each in set(alphabet) if each.encode() not in usable):
                raise UnsupportedError(
                    f"the tokenizer has no token for {listing(map(repr, missing))} alone",
                    hint="a record needs a tokenizer that keeps text as it is, as GPT-2's does",
                )
        self.last_needed = max(min(usable[letter]) for letter in letters)
        self.by_start: dict[bytes, list[int]] = {
            text[:length]: [] for text in usable for length in range(1, len(text))
        }
        self.by_start.update(usable)


def _token_bytes(tokenizer: Any) -> Iterator[tuple[int, bytes]]:
    """Each is decoded between two letters, since tokenizers treat the ends of a text specially."""
    added = tokenizer.added_tokens_decoder.items()
    special = {*tokenizer.all_special_ids, *(token for token, entry in added if entry.special)}
    names = {token: name for name, token in tokenizer.get_vocab().items() if token not in special}
    letter = tokenizer.encode("a", add_special_tokens=False)[-1]
    framed = [[letter], [letter, letter], *([letter, token, letter] for token in names)]
    first, both, *texts = tokenizer.batch_decode(framed, clean_up_tokenization_spaces=False)
    last = both[len(first) :]
    for (token, name), framed_text in zip(names.items(), texts, strict=True):
        text = framed_text[len(first) : len(framed_text) - len(last)]
        if text and "\ufffd" not in text:
            if framed_text == first + text + last:
                yield token, text.encode()
        elif match := _BYTE_TOKEN.fullmatch(name):
            yield token, bytes([int(match[1], 16)])
        elif (raw := _named_bytes(name)) and (text or not _is_whole(raw)):
            yield token, raw


def _named_bytes(name: str) -> bytes:
    """The bytes that a byte-level token is named after. Any other name has none."""
    letters = name.translate(_NAMED_BYTES)
    return letters.encode("latin-1") if max(letters, default="") <= "\xff" else b""


def _is_whole(text: bytes) -> bool:
    return text.decode(errors="ignore").encode() == text

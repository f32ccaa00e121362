"""Telling which encoding a text file is in: UTF-8, UTF-16, GBK or Windows-1252.

Beautiful Soup's `UnicodeDammit` chooses the first of these in which a sample of the file is valid. It cannot
be given the file as it is, because a GBK character is a byte above 127 and one more byte, which may be a
letter. The "öp" of a Windows-1252 file's "Köpfe" would thus pass for a Chinese character. So the sample
holds only the bytes that are not ASCII, and a byte with no other such byte near it stands alone there, which
GBK does not allow.

A few files are valid in two of these encodings, and can be read in the wrong one. Only names and labels are
affected, and saving the file as UTF-8 avoids it. They are:

- a Windows-1252 file in which every accented letter has another beside it, as in "Größe";
- a GBK file in which a traditional or rare character stands alone as a name, as "門" does;
- a GBK file whose only Chinese happens to be valid UTF-8, as "投影" is.
"""

import json
import re
from itertools import chain, filterfalse, islice
from typing import BinaryIO

# Chinese is tried first, because nearly any bytes are valid in Windows-1252.
_LEGACY_ENCODINGS = ("gb18030", "cp1252")
# All bytes are valid in this encoding, so it is chosen only for a file that is no text. Without it, the
# library would log a warning for such a file.
_ANY_BYTES = "latin-1"
_NON_ASCII = re.compile(rb"(?:[\x80-\xff][0-9@-\xff]?){2,}|[\x80-\xff]")
_BLOCK_BYTES = 2**20
_MAX_BLOCKS = 256


def encoding_of(file: BinaryIO) -> str | None:
    """Return the file's encoding, or None if it is in none that l2sim reads. Leave the file at its start."""
    from bs4 import UnicodeDammit

    file.seek(0)
    blocks = iter(lambda: file.read(_BLOCK_BYTES) + file.readline(_BLOCK_BYTES), b"")
    first_block = next(blocks, b"")
    non_ascii_blocks = filterfalse(bytes.isascii, chain([first_block], islice(blocks, _MAX_BLOCKS)))
    block = next(non_ascii_blocks, first_block)
    file.seek(0)
    may_be_utf_16 = b"\0" in first_block
    sample = block if may_be_utf_16 else b" ".join(_NON_ASCII.findall(block))
    # A block ends at a newline, which in UTF-16 may be half a character. The spaces fill an empty sample.
    sample += b"\0" * (len(sample) % 2) + b"  "
    # This function of the json module tells UTF-8 from UTF-16 in any text that begins with ASCII.
    candidates = [json.detect_encoding(first_block), *_LEGACY_ENCODINGS, _ANY_BYTES]
    encoding = UnicodeDammit(sample, user_encodings=candidates).original_encoding
    return None if encoding == _ANY_BYTES else encoding

"""Text files as people save them."""

import re

from mmretrieval.errors import UserError, reason
from mmretrieval.files import StrPath, absolute

ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252", "gb18030"]


def decode(data: bytes) -> str:
    import chardet

    return data.decode(
        chardet.detect(data, include_encodings=ENCODINGS, max_bytes=len(data) + 1)["encoding"] or "utf-8"
    )


def lines(text: str) -> tuple[str, ...]:
    """The lines that hold something, without the space around them."""
    return tuple(filter(None, map(str.strip, re.split(r"[\r\n]", text))))


def read_text(path: StrPath) -> str:
    try:
        return decode(absolute(path).read_bytes())
    except UnicodeError as error:
        raise UserError(f"{path} is not text in a known encoding; save it as UTF-8.") from error
    except OSError as error:
        raise UserError(f"Cannot read {path} ({reason(error)}); give the path of a text file.") from error


def read_lines(path: StrPath) -> list[str]:
    """A list of labels or templates, one a line."""
    found = lines(read_text(path))
    if not found:
        raise UserError(f"{path} is empty; write one entry on each line.")
    return list(found)

"""Events in JSON Lines: one object of plain JSON values on each line, in UTF-8."""

from collections.abc import Iterator
from io import TextIOWrapper
from json import JSONDecodeError, JSONDecoder
from typing import BinaryIO

from materializer.core import limits
from materializer.core.events import MemoryEvent
from materializer.errors import BadRecord, MaterializerError
from materializer.log.spelling import Speller

# Pairs keep a repeated key, which a dict would hide. NaN and Infinity are left to fail as their field.
_parse_json = JSONDecoder(object_pairs_hook=tuple).decode
_UTF16_MARKS = ("\udcff\udcfe", "\udcfe\udcff")  # As `surrogateescape` renders them.
_REMEDY = "the file must be UTF-8"


def read_lines(stream: BinaryIO, spell: Speller) -> Iterator[tuple[int, MemoryEvent | BadRecord]]:
    """Each line that is not blank, with its number. LF, CRLF and CR end a line, and nothing else does.

    Raises MaterializerError on a UTF-16 byte order mark, since no line after it could be read.
    """
    with TextIOWrapper(stream, encoding="utf-8-sig", errors="surrogateescape") as text:
        number = 0
        while line := text.readline(limits.LINE_CHARACTERS + 1):
            number += 1
            if number == 1 and line.startswith(_UTF16_MARKS):
                raise MaterializerError(f"it starts like UTF-16; {_REMEDY}")
            if len(line) > limits.LINE_CHARACTERS and not line.endswith("\n"):
                if not _skip_line(text, line):
                    detail = f"the line is over the limit of {limits.LINE_CHARACTERS} characters"
                    yield number, BadRecord("oversized", detail)
            elif not line.isspace():
                item: MemoryEvent | BadRecord
                try:
                    item = spell(_parse_line(line))
                except BadRecord as fault:
                    item = fault.with_traceback(None)  # Its frames would keep the line in memory.
                yield number, item


def _skip_line(text: TextIOWrapper, piece: str) -> bool:
    """Drop the rest of the line that starts with `piece`, and tell whether all of it was blank."""
    blank = piece.isspace()
    while not piece.endswith("\n") and (piece := text.readline(64 * 1024)):
        blank = blank and piece.isspace()
    return blank


def _parse_line(line: str) -> object:
    try:
        if not line.isascii():
            line.encode()  # Fails on the surrogates that stand for bad bytes.
        return _parse_json(line.removesuffix("\n"))
    except UnicodeEncodeError as error:
        fault = BadRecord("undecodable", f"invalid byte at column {error.start + 1}; {_REMEDY}")
    except JSONDecodeError as error:
        if "\0" in line:
            detail = f"the line holds NUL bytes, as UTF-16 does; {_REMEDY}"
        else:
            detail = f"not valid JSON: {error.msg.removesuffix(' at')} at column {error.colno}"
        fault = BadRecord("undecodable", detail)
    except ValueError:
        fault = BadRecord("malformed", "a number has too many digits")
    except RecursionError:
        fault = BadRecord("malformed", "values are nested too deeply")
    # Raised out here so that it does not chain an error that holds the line.
    raise fault

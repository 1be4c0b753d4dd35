"""Reads text as people save it."""

import json
import os
import re
import tomllib
from functools import lru_cache
from pathlib import Path
from typing import Any

import chardet

from difffabric.errors import InputError, at

MAX_FILE_BYTES = 2**30
PathLike = str | os.PathLike[str]

FORMULA = r"[=+\-@\t\r]"  # what makes a spreadsheet evaluate a cell
_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252")
# A terminal's bells, backspaces and colours are no sign of a binary file.
_CONTROLS_AS_SPACES = bytes.maketrans(b"\a\b\x1a\x1b", b"    ")

read_so_far: set[Path] = set()  # so that a command never writes over its own input


def read_text(path: PathLike) -> str:
    """A file's text, with plain line ends and spaces, and no terminal colours."""
    with at(path):
        text = _decoded(read_bytes(Path(path)))
    if "\r" in text:
        text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]", "", text)
    for stray in "\x1a\ufeff\u200b":
        text = text.replace(stray, "")
    text = re.sub(r"(?m)^```[\w-]* *$", "", text) if "```" in text else text  # pasted from a chat
    return text if text.isascii() else re.sub("[\xa0\u2009\u202f]", " ", text)


def read_bytes(path: Path) -> bytes:
    read_so_far.add(Path(os.path.realpath(path)))
    try:
        if path.is_dir():
            raise InputError("this is a folder; name a file in it")
        if (status := path.stat()).st_size <= MAX_FILE_BYTES:
            data = path.read_bytes() if path.is_file() else _read_pipe(path, status.st_ino)
            if len(data) <= MAX_FILE_BYTES:
                return data
        raise InputError(f"the file is over the limit of {MAX_FILE_BYTES / 2**20:,.0f} MiB")
    except FileNotFoundError:
        raise InputError("no such file") from None
    except OSError as error:
        raise InputError(f"cannot be read: {error.strerror}") from None


@lru_cache(maxsize=8)
def _read_pipe(path: Path, inode: int) -> bytes:
    """A pipe can be read only once, but its format is detected before it is parsed."""
    with path.open("rb") as pipe:
        return pipe.read(MAX_FILE_BYTES + 1)


def _decoded(data: bytes) -> str:
    if data.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x1f\x8b")):
        raise InputError("this is a workbook or an archive; save or unpack it as text or CSV")
    plain = data.translate(_CONTROLS_AS_SPACES)
    found = chardet.detect(plain, max_bytes=MAX_FILE_BYTES, include_encodings=_ENCODINGS)
    if found["encoding"] is None:
        raise InputError("this is not a text file; save it as text or CSV")
    text = data.decode(found["encoding"], "replace").rstrip("\0")
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"this is not a text file: line {line} holds a NUL byte")
    return text


def read_toml(path: PathLike) -> dict[str, Any]:
    text = read_text(path)
    with at(path):
        try:
            return tomllib.loads(text)
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            hint = 'text and quantities go in straight quotes, as in "400 Gbps"'
            raise InputError(f"not valid TOML: {error}; {hint}") from None


def read_json(path: PathLike) -> Any:
    text = read_text(path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        with at(path, getattr(error, "lineno", None)):
            raise InputError(f"not valid JSON: {getattr(error, 'msg', error)}") from None

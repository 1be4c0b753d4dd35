"""Reads text as people save it, and writes files without losing any."""

import json
import os
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from difffabric.errors import InputError, at
from difffabric.errors import warn as warn

if TYPE_CHECKING:
    import pandas as pd

MAX_FILE_BYTES = 2**30
PathLike = str | os.PathLike[str]

FORMULA = r"[=+\-@\t\r]"  # what makes a spreadsheet evaluate a cell
_LOCK = ".difffabric.lock"
_SAVE_AS_UTF8 = (
    'save it as UTF-8 ("CSV UTF-8" in a spreadsheet, `Out-File -Encoding utf8` in PowerShell)'
)


def read_text(path: PathLike) -> str:
    """A UTF-8 file's text, with plain line ends and spaces, and no terminal colours."""
    with at(path):
        text = _decoded(read_bytes(Path(path)))
    text = re.sub(r"\r*\n|\r", "\n", text) if "\r" in text else text
    text = re.sub(r"\x1b\[[0-9;?]*[A-Za-z]|[\x1a\ufeff\u200b]", "", text)  # colours, stray marks
    text = re.sub(r"(?m)^```[\w-]* *$", "", text) if "```" in text else text  # pasted from a chat
    return text if text.isascii() else re.sub("[\xa0\u2009\u202f]", " ", text)


def read_bytes(path: Path) -> bytes:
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
    try:
        text = data.decode("utf-8-sig").rstrip("\0")
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise InputError(f"line {line} is not UTF-8 text; {_SAVE_AS_UTF8}") from None
    if "\0" in text:
        line = text.count("\n", 0, text.index("\0")) + 1
        raise InputError(f"this is not a text file: line {line} holds a NUL byte; {_SAVE_AS_UTF8}")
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


def claim(paths: Iterable[PathLike], force: bool = False) -> None:
    """Refuses, before any work is spent, files that exist already or cannot be written."""
    for path in map(Path, paths):
        with at(path):
            folder = next(each for each in path.absolute().parents if os.path.lexists(each))
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise InputError(f"cannot be written: {folder} is not a folder you can write in")
            if path.exists() and not path.is_file():
                raise InputError("exists, and is not a plain file; choose another --out")
            if path.exists() and not force:
                raise InputError("exists; choose another --out, or pass --force to replace it")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Refuses a folder that another command is writing to. A killed one's lock frees itself."""
    from filelock import FileLock, Timeout

    made = [each for each in (folder, *folder.parents) if not each.exists()]
    lock = FileLock(folder / _LOCK, timeout=0, thread_local=False)
    with at(folder):
        try:
            lock.acquire()
        except Timeout:
            raise InputError(
                "another command is writing to it now; wait for that one, or choose another --out"
            ) from None
        except OSError as error:
            raise InputError(f"cannot be written: {error.strerror}") from None
    try:
        yield
    finally:
        with suppress(OSError):  # a folder that holds anything stays
            (folder / _LOCK).unlink()
            for each in made:
                each.rmdir()
        lock.release()


def write_files(contents: Mapping[Path, bytes | str], force: bool = False) -> None:
    """Writes every file or none, making their folders. A full disk leaves the old ones whole."""
    claim(contents, force)
    targets = {path: path.resolve() for path in contents}
    drafts = {path: to.with_name(f".{to.name}.{os.getpid()}.tmp") for path, to in targets.items()}
    try:
        for path, data in contents.items():
            drafts[path].parent.mkdir(parents=True, exist_ok=True)
            drafts[path].write_bytes(
                data.encode(errors="replace") if isinstance(data, str) else data
            )
        for path, draft in drafts.items():
            draft.replace(targets[path])
    except OSError as error:
        with at(path):
            raise InputError(f"cannot be written: {error.strerror}") from None
    finally:
        for draft in drafts.values():
            with suppress(OSError):  # it was renamed, or never made
                draft.unlink()


def write_bytes(path: PathLike, data: bytes, force: bool = False) -> None:
    write_files({Path(path): data}, force)


def write_text(path: PathLike, text: str, force: bool = False) -> None:
    write_files({Path(path): text}, force)


def write_csv(path: PathLike, table: "pd.DataFrame", force: bool = False) -> None:
    write_text(path, csv_text(table), force)


def csv_text(table: "pd.DataFrame") -> str:
    """CSV in which a spreadsheet takes no text for a formula."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA, cell) else cell

    safe = table.apply(lambda column: column.map(inert) if column.dtype.kind == "O" else column)
    return safe.rename(columns=inert).to_csv(index=False, lineterminator="\n")

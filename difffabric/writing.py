"""Writes files whole, and loses none."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from difffabric.errors import InputError, at
from difffabric.files import FORMULA, PathLike

if TYPE_CHECKING:
    import pandas as pd

_LOCK = ".difffabric.lock"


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

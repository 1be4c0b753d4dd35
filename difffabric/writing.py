"""Writes files whole, and loses none of the user's."""

import glob
import hashlib
import json
import os
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from difffabric.errors import InputError, at
from difffabric.files import FORMULA, PathLike

if TYPE_CHECKING:
    import pandas as pd

RECORD = ".difffabric.json"  # in a folder: each file that a command wrote there, and its SHA-256
_LOCK = ".difffabric.lock"


@dataclass(frozen=True)
class Folder:
    """Where a command puts its result. With `force`, that takes the place of every earlier one.

    A file is an earlier result's if the folder's record has it, unchanged. Any other is the user's,
    and so is each of the command's `inputs`. Where there is no record, names are all there is to go
    by: `kin` are patterns for what the same command writes under other options.
    """

    path: Path
    force: bool = False
    kin: Collection[str] = ()
    inputs: Collection[Path] = ()

    def claim(self, names: Collection[str]) -> dict[str, str]:
        """Refuses a result of these names, or else gives the record of the earlier files."""
        claim([self.path / name for name in names], self.force, self.inputs)
        record = self._record()
        ours = {name: sha for name, sha in record.items() if _sha_of(self.path / name) == sha}
        replaced = {name for name in names if (self.path / name).exists()}
        found = (each for kind in self.kin for each in self.path.glob(kind))
        kin = {each.relative_to(self.path).as_posix() for each in found if not self._is_input(each)}
        kin -= replaced
        if not self.force:
            self._refuse(kin & record.keys(), "an earlier run wrote {}", "pass --force")
        edited = (replaced | kin) & (record.keys() - ours.keys())
        self._refuse(edited, "since difffabric wrote {}, someone has made changes")
        if record:
            self._refuse(replaced - record.keys(), "no earlier run wrote {}, which would be lost")
        elif replaced:
            self._refuse(kin, "an earlier run may have left {}, which this one would not replace")
        return ours

    def write(self, contents: Mapping[str, bytes | str]) -> list[Path]:
        """All of these files or none. The caller holds the folder `locked`."""
        earlier = self.claim(contents)
        files = {name: _encoded(data) for name, data in contents.items()}
        kept = {n: s for n, s in earlier.items() if not self.force or self._is_input(self.path / n)}
        shas = kept | {name: hashlib.sha256(data).hexdigest() for name, data in files.items()}
        record = json.dumps({"format_version": 1, "files": shas}, indent=2, sort_keys=True) + "\n"
        files = {RECORD: record.encode()} | files
        stale = [self.path / name for name in earlier.keys() - shas.keys()]
        paths = {self.path / name: data for name, data in files.items()}
        try:
            _swap(paths, stale)
            for draft in [each for path in (*paths, *stale) for each in _drafts(path)]:
                draft.unlink()  # a killed command left it
        finally:
            for folder in {each.parent for each in (*paths, *stale)} - {self.path}:
                with suppress(OSError):  # a folder that holds anything stays
                    folder.rmdir()
        return [self.path / name for name in contents]

    def _record(self) -> dict[str, str]:
        try:
            files = json.loads((self.path / RECORD).read_bytes())["files"].items()
            inside = self.path.resolve()
            return {n: s for n, s in files if (inside / n).parent.resolve().is_relative_to(inside)}
        except (OSError, ValueError, LookupError, TypeError, AttributeError):
            return {}  # there is none, or it is damaged

    def _is_input(self, path: Path) -> bool:
        return path.resolve() in self.inputs

    def _refuse(self, names: Set[str], cause: str, way_on: str = "move that away") -> None:
        if names:
            cause = cause.format(", ".join(sorted(names)))
            with at(self.path):
                raise InputError(f"{cause}; choose another --out, or {way_on}")


def claim(paths: Iterable[PathLike], force: bool = False, inputs: Collection[Path] = ()) -> None:
    """Refuses, before any work is spent, files that exist already or cannot be written."""
    for path in map(Path, paths):
        with at(path):
            folder = next(each for each in path.absolute().parents if os.path.lexists(each))
            if not (folder.is_dir() and os.access(folder, os.W_OK)):
                raise InputError(f"cannot be written: {folder} is not a folder you can write in")
            if not path.exists():
                continue
            if not path.is_file():
                raise InputError("exists, and is not a plain file; choose another --out")
            if path.resolve() in inputs:
                raise InputError("is an input, and would be written over; choose another --out")
            if not force:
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
    """Writes every file or none, making their folders. They belong to no folder's result."""
    claim(contents, force)
    _swap({path: _encoded(data) for path, data in contents.items()})


def write_bytes(path: PathLike, data: bytes, force: bool = False) -> None:
    write_files({Path(path): data}, force)


def write_text(path: PathLike, text: str, force: bool = False) -> None:
    write_files({Path(path): text}, force)


def write_csv(path: PathLike, table: "pd.DataFrame", force: bool = False) -> None:
    write_text(path, csv_text(table), force)


def label(path: PathLike) -> str:
    """An input's name in a result, which holds no absolute path."""
    return os.path.relpath(path) if Path(path).is_absolute() else str(path)


def csv_text(table: "pd.DataFrame") -> str:
    """CSV in which a spreadsheet takes no text for a formula."""

    def inert(cell: Any) -> Any:
        return f"'{cell}" if isinstance(cell, str) and re.match(FORMULA, cell) else cell

    safe = table.apply(lambda column: column.map(inert) if column.dtype.kind == "O" else column)
    return safe.rename(columns=inert).to_csv(index=False, lineterminator="\n")


def _swap(contents: Mapping[Path, bytes], stale: Iterable[Path] = ()) -> None:
    """Puts these files in the place of the old and the stale ones; after any failure, none.

    The old ones step aside before a new one comes, so that not even a kill leaves some of each.
    """
    targets = {path.resolve(): data for path, data in contents.items()}
    new = {path: _draft(path, "new") for path in targets}
    leaving = [path for path in (*targets, *stale) if path.exists()] if len(targets) > 1 else []
    old = {path: _draft(path, "old") for path in leaving}
    made: list[tuple[Path, Path]] = []
    try:
        for path, data in targets.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            new[path].write_bytes(data)
        for path, aside in old.items():
            made.append((path, aside))
            path.replace(aside)
        for path, draft in new.items():
            made += [(draft, path)] * (len(targets) > 1)  # one file's renaming is whole already
            draft.replace(path)
    except BaseException as error:  # Ctrl-C too
        for source, target in reversed(made):
            with suppress(FileNotFoundError):  # the last was not made
                target.replace(source)
        if not isinstance(error, OSError):
            raise
        with at(path):
            raise InputError(f"cannot be written: {error.strerror}") from None
    else:
        for aside in old.values():
            aside.unlink()
    finally:
        for draft in new.values():
            with suppress(OSError):  # it was renamed, or never made
                draft.unlink()


def _draft(path: Path, age: str) -> Path:
    return path.with_name(f".{path.name}.{os.getpid()}.{age}.tmp")


def _drafts(path: Path) -> Iterator[Path]:
    return path.parent.glob(f".{glob.escape(path.name)}.[0-9]*.tmp")


def _encoded(data: bytes | str) -> bytes:
    return data.encode(errors="replace") if isinstance(data, str) else data


def _sha_of(path: Path) -> str | None:
    if not (path.is_file() and os.access(path, os.R_OK)):
        return None
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()

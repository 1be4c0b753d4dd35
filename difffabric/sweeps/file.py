"""A sweep's file, and the parts beside it from which a killed sweep resumes."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pandas as pd
import pyarrow as pa

from difffabric.errors import InputError, at, warn
from difffabric.files import PathLike
from difffabric.writing import claim, locked, write_bytes, write_csv

VERSION = 1
SUFFIXES = (".csv", ".parquet")


class SweepFile(ExitStack):
    """Each chunk of rows is written whole or not at all, under the sweep's fingerprint.

    From `resume` until its `with` block ends, it holds the parts' folder locked.
    """

    def __init__(self, path: PathLike, fingerprint: str, force: bool) -> None:
        super().__init__()
        self.path, self.fingerprint, self.force = Path(path), fingerprint, force
        if self.path.suffix.lower() not in SUFFIXES:
            with at(path):
                raise InputError(f"a sweep's file must end in {' or '.join(SUFFIXES)}")
        self.folder = self.path.with_name(f"{self.path.name}.parts")

    def resume(self) -> bytes | None:
        """The rows that an earlier try finished, as Parquet."""
        claim([self.path, self.folder / "part"], self.force)
        self.enter_context(locked(self.folder))
        others = [part for part in self._parts() if not part.name.startswith(self.fingerprint)]
        if others and not self.force:
            with at(self.folder):
                raise InputError(
                    "holds the rows of another sweep, which did not finish; run that one again, "
                    "choose another --out, or pass --force to drop them"
                )
        tables = []
        for part in self._parts():
            try:
                if part not in others:
                    tables.append(_read_part(part))
                    continue
            except (OSError, ValueError, KeyError, pa.ArrowException):
                warn(f"{part} is damaged, so its runs are made again")
            part.unlink()
        return pd.concat(tables).to_parquet() if tables else None

    def keep(self, rows: pd.DataFrame) -> None:
        name = f"{self.fingerprint}-{rows.index[0]:08}-{rows.index[-1]:08}.parquet"
        with self._resumable():
            data = rows.to_parquet(index=True, write_page_checksum=True)
            write_bytes(self.folder / name, data, force=True)

    def finish(self, table: pd.DataFrame) -> None:
        table = table.assign(format_version=VERSION)
        with self._resumable():
            if self.path.suffix.lower() == ".csv":
                write_csv(self.path, table, self.force)
            else:
                write_bytes(self.path, table.to_parquet(index=False), self.force)
        for part in [*self._parts(), *self.folder.glob(".*.tmp"), self.folder / "lock"]:
            part.unlink(missing_ok=True)  # earlier releases named their lock so
        self.close()
        with suppress(OSError):  # it holds something that is not ours
            self.folder.rmdir()

    @contextmanager
    def _resumable(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            raise InputError(
                f"{error}. The rows so far are kept in {self.folder}, "
                "and the same sweep goes on from them"
            ) from None

    def _parts(self) -> list[Path]:
        return sorted(self.folder.glob("[0-9a-f]" * len(self.fingerprint) + "-*-*.parquet"))


def _read_part(part: Path) -> pd.DataFrame:
    return pd.read_parquet(io.BytesIO(part.read_bytes()), page_checksum_verification=True)

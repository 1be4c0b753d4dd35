"""A sweep's file, and the parts beside it from which a killed sweep resumes."""

import io
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import pandas as pd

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
        with at(path):
            if (suffix := self.path.suffix.lower()) not in SUFFIXES:
                raise InputError(f"a sweep's file must end in {' or '.join(SUFFIXES)}")
            if suffix == ".parquet" and not find_spec("pyarrow"):
                raise InputError("Parquet needs: pip install 'difffabric[parquet]'; or write .csv")
        self.folder = self.path.with_name(f"{self.path.name}.parts")

    def resume(self) -> bytes | None:
        """The rows that an earlier try finished, `packed`."""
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
                    tables.append(unpacked(part.read_bytes()))
                    continue
            except (OSError, ValueError, KeyError, EOFError, BadZipFile):
                warn(f"{part} is damaged, so its runs are made again")
            part.unlink()
        return packed(pd.concat(tables)) if tables else None

    def keep(self, rows: pd.DataFrame) -> None:
        name = f"{self.fingerprint}-{rows.index[0]:08}-{rows.index[-1]:08}.npz"
        with self._resumable():
            write_bytes(self.folder / name, packed(rows), force=True)

    def finish(self, table: pd.DataFrame) -> None:
        table = table.assign(format_version=VERSION)
        with self._resumable():
            if self.path.suffix.lower() == ".csv":
                write_csv(self.path, table, self.force)
            else:
                write_bytes(self.path, table.to_parquet(index=False), self.force)
        for part in [*self._parts(), *self.folder.glob(".*.tmp")]:
            part.unlink(missing_ok=True)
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
        return sorted(self.folder.glob("[0-9a-f]" * len(self.fingerprint) + "-*-*.*"))


def packed(rows: pd.DataFrame) -> bytes:
    """As NumPy's archive, which keeps each number exactly and has a checksum."""
    texts = rows.select_dtypes(exclude=["number", "bool"])
    widths = {name: f"U{texts[name].str.len().max()}" for name in texts}
    np.savez(file := io.BytesIO(), rows=rows.to_records(column_dtypes=widths))
    return file.getvalue()


def unpacked(data: bytes) -> pd.DataFrame:
    return pd.DataFrame(np.load(io.BytesIO(data))["rows"]).set_index("index").rename_axis(None)

"""What a synchronization job reads besides its TOML: labelled data, and measured step times."""

import gzip
import io
import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from difffabric.errors import InputError, at
from difffabric.fabric.names import natural_order, one_spelling
from difffabric.files import MAX_FILE_BYTES, read_bytes
from difffabric.formats.text.csv_table import (
    PLACEHOLDER,
    aliases_of,
    numbers,
    quantities,
    read_table,
    without_point,
)
from difffabric.sync.env.cluster import MAX_WORKERS
from difffabric.sync.env.data import Dataset
from difffabric.units import time_us

MAX_MEASURED_STEPS = 10_000_000  # workers times the longest log

_IDX_TYPES = {8: "u1", 9: "i1", 11: ">i2", 12: ">i4", 13: ">f4", 14: ">f8"}
_SAMPLES, _LABELS = ("x", "images", "data", "features"), ("y", "labels", "target", "targets")
_TRAINING, _VALIDATION = ("train",), ("validation", "val", "valid", "test", "t10k")
_STEP_HEADINGS = aliases_of(
    worker="worker id, rank, global rank, local rank",
    time="step time, step, step duration, iteration time, iter time, duration, time",
    step="iteration, iter",
    host="hostname, node",
)


def read_dataset(path: Path, labels: Path | None = None, **kinds: Any) -> Dataset:
    """From an `.npz`, a folder of IDX files named as MNIST's, or an IDX file and its labels.

    `kinds` are `Dataset.of`'s `tokens` and `regression`.
    """
    if labels is not None:
        x, y = _read_idx(path), _read_idx(labels)
        with at(path):
            return Dataset.of(x, y, **kinds)
    with at(path):
        if path.is_dir():
            files = {_idx_name(each): each for each in sorted(path.glob("*idx*")) if each.is_file()}
            arrays = {name: _read_idx(file) for name, file in files.items()}
        else:
            arrays = _read_npz(path)
        training = _pair(arrays, _TRAINING) or _pair(arrays, ("",))
        if training is None:
            raise InputError(
                f"it holds {', '.join(arrays) or 'no arrays'}; it needs x and y, or x_train and "
                "y_train, or IDX files named as train-images-idx3-ubyte and train-labels-idx1-ubyte"
            )
        return Dataset.of(*training, _pair(arrays, _VALIDATION), **kinds)


def _pair(
    arrays: dict[str, np.ndarray], splits: tuple[str, ...]
) -> tuple[np.ndarray, np.ndarray] | None:
    by_words = {
        frozenset(name.lower().replace("-", "_").split("_")): a for name, a in arrays.items()
    }
    for split in splits:
        x, y = (
            [
                by_words[words]
                for name in names
                if (words := frozenset({name, split} - {""})) in by_words
            ]
            for names in (_SAMPLES, _LABELS)
        )
        if x and y:
            return x[0], y[0]
    return None


def _idx_name(path: Path) -> str:
    return path.name.partition("idx")[0].strip("-_.")


def _read_npz(path: Path) -> dict[str, np.ndarray]:
    data = read_bytes(path)
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(each.file_size for each in archive.infolist()) > MAX_FILE_BYTES:
                raise InputError(f"its arrays are over the limit of {MAX_FILE_BYTES >> 20:,} MiB")
        with np.load(io.BytesIO(data), allow_pickle=False) as arrays:
            return dict(arrays)
    except InputError:
        raise
    except (zipfile.BadZipFile, zlib.error, EOFError, MemoryError):
        raise InputError("this is no whole .npz file; for an IDX file, give `labels` too") from None
    except ValueError:
        raise InputError(
            "its arrays must be numbers or text; Python objects are not read"
        ) from None


def _read_idx(path: Path) -> np.ndarray:
    with at(path):
        data = read_bytes(path)
        try:
            if data.startswith(b"\x1f\x8b"):
                data = gzip.GzipFile(fileobj=io.BytesIO(data)).read(MAX_FILE_BYTES + 1)
        except (OSError, EOFError, zlib.error) as error:
            raise InputError(f"cannot be read: {error}") from None
        if len(data) > MAX_FILE_BYTES:
            raise InputError(f"it is over the limit of {MAX_FILE_BYTES >> 20:,} MiB")
        if (
            len(data) < 4
            or any(data[:2])
            or data[2] not in _IDX_TYPES
            or len(data) < 4 + 4 * data[3]
        ):
            raise InputError("this is no IDX file")
        kind, start = np.dtype(_IDX_TYPES[data[2]]), 4 + 4 * data[3]
        shape = np.frombuffer(data[4:start], ">u4").tolist()
        if (size := math.prod(shape) * kind.itemsize) != len(data) - start:
            raise InputError(
                f"its header promises {size:,} bytes, but {len(data) - start:,} follow"
            )
        return np.frombuffer(data, kind, offset=start).reshape(shape)


def read_step_times(path: Path) -> np.ndarray:
    """Milliseconds, a row for each worker in the order of their names, padded with NaN."""
    table = read_table(
        path,
        ["worker"],
        ["step", "epoch", "host", "time"],
        _STEP_HEADINGS,
        ["worker", "host"],
        with_units=["time"],
        bears=lambda extra: extra.says("count|repeats?|weight|probability|units?"),
        most_rows=MAX_MEASURED_STEPS,
    )
    with at(path):
        if "time" not in table or table.empty:
            raise InputError("it needs rows, and one column of times: step_ms, step_us or step_s")
        step_ms = quantities(table, "time", lambda text, unit: time_us(text, unit) / 1000)
        if (bad := (step_ms <= 0) | table["worker"].str.fullmatch(PLACEHOLDER)).any():
            with at(path, table.index[int(bad.argmax())]):
                raise InputError("a step needs a worker, and a time above 0")
        is_word = ~table["worker"].str.contains(r"\d")
        is_odd_one = (table["worker"] == "0").any() or table["worker"].duplicated().any()
        if is_word.sum() == 1 and is_word.iloc[-1] and is_odd_one:
            with at(path, table.index[-1]):
                raise InputError("this looks like a row of totals; remove it, or number its worker")
        worker = _places(table["worker"])
        if "host" in table:  # each host may count its ranks from 0
            pairs = worker * len(table) + _places(table["host"])
            worker = np.unique(pairs, return_inverse=True)[1]
        place = [numbers(table, name, 0) for name in ("step", "epoch")]
        order = np.lexsort([step_ms * ("step" in table), *place, worker])
        counts = np.bincount(worker)
        if len(counts) > MAX_WORKERS or len(counts) * counts.max() > MAX_MEASURED_STEPS:
            raise InputError(f"keep it to {MAX_WORKERS:,} workers and {MAX_MEASURED_STEPS:,} steps")
        log_ms = np.full((len(counts), counts.max()), np.nan)
        log_ms[np.arange(counts.max()) < counts[:, None]] = step_ms[order]
        return log_ms


def _places(names: pd.Series) -> np.ndarray:
    """Each name's place among the different ones, however it is spelt."""
    codes, written = pd.factorize(without_point(names))
    keys = [name.casefold() for name in one_spelling(written.tolist()).values()]
    ordered = sorted(set(keys), key=lambda key: (natural_order(key), key))
    place = {key: index for index, key in enumerate(ordered)}
    return np.array([place[key] for key in keys])[codes]

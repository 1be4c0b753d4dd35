"""The tables of a TOML file, checked against pydantic models, with errors that name the line."""

import re
from collections import Counter
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from difffabric.errors import InputError, at, unknown
from difffabric.files import PathLike, read_text, read_toml
from difffabric.formats.scenario.values import spelling

Keys = tuple[str | int, ...]
T = TypeVar("T", bound="Table")

_HEADER = re.compile(r"\s*(\[\[?)\s*([A-Za-z][\w. -]*)\]")
_KEY = re.compile(r"""\s*["']?([\w -]+?)["']?\s*[=.]""")
_JOBS_OF_FORMAT_1 = {"gradient_bytes": 2, "sequence_parallel": True}
_USUAL_SLIPS = {
    "bytes": "size",
    "gbps": "speed",
    "bandwidth": "speed",
    "type": "kind",
}


class Table(BaseModel):
    """A field's alias is its key in the file; its name is the argument that it becomes."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    def given(self, *but: str) -> dict[str, Any]:
        """The keys that the file sets. Defaults stay with the function that takes them."""
        return {name: getattr(self, name) for name in self.model_fields_set - set(but)}


@dataclass(frozen=True)
class Section:
    """One table of a file, unchecked, and where it stands."""

    path: Path
    lines: Mapping[Keys, int]
    keys: Keys
    values: dict[str, Any]
    version: int  # of the file's format; `with_explicit_keys` says what it implies

    @classmethod
    def read(cls, path: PathLike) -> Self:
        """A file's top level, less its `format_version`."""
        top = cls(Path(path), _lines(read_text(path)), (), {}, 1)._inner((), read_toml(path))
        with top.at("format_version"):
            if (version := top.values.pop("format_version", 1)) not in (1, "1", 2, "2"):
                raise InputError(f"this difffabric reads 1 and 2, not {version!r}; upgrade it")
        return replace(top, version=int(version))

    def at(self, *keys: str | int) -> AbstractContextManager[None]:
        """Names this table, or a key of it, in an `InputError` raised inside."""
        keys = self.keys + keys
        known = (keys[:n] for n in range(len(keys), 0, -1) if keys[:n] in self.lines)
        name = "".join(f"[{key + 1}]" if isinstance(key, int) else f".{key}" for key in keys)
        return at(self.path, self.lines.get(next(known, ())), name[1:])

    def table(self, key: str) -> Self:
        """The table under a key; an empty one if there is none."""
        return self._inner((key,), self.values.get(key, {}))

    def tables(self, key: str) -> list[Self]:
        """The tables under a key, whether the file has `[key]` or `[[key]]`."""
        found = self.values.get(key, [])
        if not isinstance(found, list):
            return [self.table(key)]
        return [self._inner((key, place), each) for place, each in enumerate(found)]

    def with_explicit_keys(self, traffic_key: str = "traffic") -> Self:
        """A file's top level with the keys that its format implies, so that no reader asks which.

        Collectives go as NCCL sends them where there is an `[nccl]` table, which format 2 implies.
        """
        if self.version == 2:
            return replace(self, values={"nccl": {}} | self.values)
        tables = [
            _JOBS_OF_FORMAT_1 | each.values
            if spelling(each.values.get("kind")) == "training"
            else each.values
            for each in self.tables(traffic_key)
        ]
        is_one = isinstance(self.values.get(traffic_key), dict)
        return replace(self, values=self.values | {traffic_key: tables[0] if is_one else tables})

    def without(self, *keys: str) -> Self:
        return replace(self, values={k: v for k, v in self.values.items() if k not in keys})

    def file(self, name: str) -> Path:
        """A file that this one names, relative to its folder."""
        return self.path.parent / Path(name.replace("\\", "/")).expanduser()

    def parse(self, model: type[T], besides: tuple[str, ...] = ()) -> T:
        """The table as a model. `besides` are keys that someone else reads."""
        known = [*(field.alias or name for name, field in model.model_fields.items()), *besides]
        for key in self.values:
            if key not in known:
                self._refuse(key, known)
        try:
            return model.model_validate(self.without(*besides).values)
        except ValidationError as errors:
            error = max(errors.errors(), key=lambda each: each["type"] == "value_error")
        with self.at(*error["loc"][:1]):
            if error["type"] == "missing":
                raise InputError("this key is needed; add it")
            if error["type"] == "value_error":
                raise InputError(str(error["ctx"]["error"]))
            raise InputError(f"{error['msg'].removeprefix('Input ')}, not {error['input']!r:.60}")

    def parse_kind(
        self, kinds: Mapping[str, type[T]], by_key: Mapping[str, type[T]], *besides: str
    ) -> T:
        """The table as the model that its `kind` names, or that one of `by_key` implies."""
        if "kind" in self.values:
            kind = spelling(str(self.values["kind"]))
            with self.at("kind"):
                if kind not in kinds:
                    raise unknown("kind", kind, kinds)
            return self.parse(kinds[kind], ("kind", *besides))
        for key, model in by_key.items():
            if key in self.values:
                return self.parse(model, besides)
        models = (*kinds.values(), *by_key.values())
        keys = {field.alias or name for m in models for name, field in m.model_fields.items()}
        for key in self.values:
            if key not in (*keys, *besides):
                self._refuse(key, ["kind", *by_key])
        with self.at():
            raise InputError(f"give a `kind` ({', '.join(kinds)}), or {' or '.join(by_key)}")

    def _refuse(self, key: str, known: list[str]) -> None:
        with self.at(key):
            if _USUAL_SLIPS.get(key) in known:
                raise InputError(f"unknown key {key!r}: did you mean {_USUAL_SLIPS[key]!r}?")
            raise unknown("key", key, known)

    def _inner(self, keys: Keys, values: Any) -> Self:
        inner = replace(self, keys=self.keys + keys, values={})
        with inner.at():
            if not isinstance(values, dict):
                raise InputError(f"must be a table of keys, not {values!r:.60}")
            for key, value in values.items():
                if spelling(key, "_") in inner.values:
                    raise InputError(f"{key!r} is given twice; remove one")
                inner.values[spelling(key, "_")] = value
        return inner


def _lines(text: str) -> dict[Keys, int]:
    """The line of each table and key, which `tomllib` does not keep."""
    lines: dict[Keys, int] = {}
    entries: Counter[Keys] = Counter()
    table: Keys = ()
    for line, content in enumerate(text.split("\n"), start=1):
        if header := _HEADER.match(content):
            table = ()
            for name in header[2].split("."):
                table += (entries[table] - 1,) * bool(entries[table]) + (spelling(name, "_"),)
            lines.setdefault(table, line)
            if header[1] == "[[":
                entries[table] += 1
                table += (entries[table] - 1,)
                lines[table] = line
        elif key := _KEY.match(content):
            lines.setdefault((*table, spelling(key[1], "_")), line)
    return lines

"""The bundled scenarios. The first line of each file says what it is."""

import tomllib
from pathlib import Path

_FOLDER = Path(__file__).parent


def catalog() -> dict[str, str]:
    """Each example's name and description."""
    names = sorted(file.stem for file in _FOLDER.glob("*.toml"))
    return {name: _text(name).partition("\n")[0].lstrip("# ") for name in names}


def path(name: str) -> Path:
    return _FOLDER / f"{name}.toml"


def is_sync(name: str) -> bool:
    """Whether the example is for `difffabric sync`."""
    return "sync" in tomllib.loads(_text(name))


def _text(name: str) -> str:
    return path(name).read_text(encoding="utf-8")

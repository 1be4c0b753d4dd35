"""`difffabric compare`: variants of a scenario side by side."""

import tomllib
from contextlib import suppress
from typing import Annotated, Any

import typer

from difffabric.cli import output, shared
from difffabric.errors import InputError
from difffabric.writing import csv_text

VERSION = 1
_FILES = ("summary.json", "comparison.csv", "runs.csv", "comparison.png")
_VARY = (
    "Values for a key: law, preset, a knob, routing, link.A:B or uplink.N (a share of its speed), "
    "tuned (no,yes), or any key of a scenario file. Repeat it for every combination."
)


def command(
    sources: shared.Inputs,
    vary: Annotated[list[str] | None, typer.Option(metavar="KEY=A,B", help=_VARY)] = None,
    seeds: Annotated[
        int, typer.Option(metavar="N", help="Runs of each variant, with other marks and hashes.")
    ] = 8,
    tune: Annotated[bool, typer.Option("--tune", help="Tune each variant first.")] = False,
    effort: Annotated[
        float, typer.Option(metavar="FACTOR", help="Multiplies the runs of each tuning.")
    ] = 1.0,
    mode: shared.Mode = "sampled",
    seed: shared.Seed = 0,
    out: shared.Out = None,
    force: shared.Force = False,
    ignore: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Set variants of a scenario side by side: other files, laws, routings or fabrics.

    Each job's time is compared with the first variant's, on the same seeds and ECMP hashes.
    """
    from difffabric.comparison.outcome import DOUBT, RESOLUTION
    from difffabric.comparison.running import compare
    from difffabric.report.canvas import png

    folder = shared.folder(out, _FILES, force)
    varied = parse_vary(vary or [])
    tunes = tune or any(key.lower() == "tuned" for key in varied)
    with output.progress("Comparing") as update:
        comparison = compare(
            sources,
            varied,
            seeds=seeds,
            seed=seed,
            tune={"effort": effort} if tunes else False,
            mode=mode,
            progress=lambda done, name: update(done, f"Comparing: {name}"),
        )
    summary = {"format_version": VERSION, "seed": seed, "mode": mode} | comparison.to_dict()
    written = []
    if folder:
        contents: dict[str, str | bytes] = {
            "summary.json": output.json_text(summary),
            "comparison.csv": csv_text(comparison.table),
            "runs.csv": csv_text(comparison.runs),
            "comparison.png": png(comparison.plot()),
        }
        written = folder.write(contents)
    if json:
        output.emit(summary | {"written": written})
    else:
        output.show_table(comparison.shown())
        output.show(
            f"\nMeans of {seeds} runs, with {1 - DOUBT:.0%} intervals. A change is within noise if "
            f"its interval holds 0, or if it is under {RESOLUTION:.0%}."
        )
        for note in comparison.notes:
            output.show(f"- {note}")
        output.show(f"Wrote {', '.join(_FILES)} in {out}" if out else "--out DIR adds a picture.")
    if not comparison.finished:
        output.note("Some runs did not finish.")
        raise typer.Exit(1)


def parse_vary(texts: list[str]) -> dict[str, list[Any]]:
    varied: dict[str, list[Any]] = {}
    for text in texts:
        key, _, values = (each.strip() for each in text.partition("="))
        if not (key and values) or key in varied:
            raise InputError(f"--vary {text}: give each key once, with values, as law=dcqcn,hpcc")
        varied[key] = _values(values)
    return varied


def _values(text: str) -> list[Any]:
    """As TOML reads them, so that quotes and brackets keep their commas; or else as bare words."""
    with suppress(tomllib.TOMLDecodeError):
        return list(tomllib.loads(f"values = [{text}]")["values"])
    if "," not in text:
        return [text]
    return [value for word in text.split(",") for value in _values(word.strip())]

"""`difffabric tune`: a better setting with before and after, or the advice to keep today's."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from difffabric import units
from difffabric.cli import cluster, output, shared
from difffabric.cli import tune_options as options
from difffabric.cli.calibrate import with_evidence
from difffabric.files import claim, write_bytes, write_csv, write_text

if TYPE_CHECKING:
    import pandas as pd

    from difffabric.control.setting import Setting
    from difffabric.tuning import Tuned

VERSION = 1  # of summary.json, and of the tables beside it
INTERRUPTED = 130
_FILES = ("setting.toml", "summary.json", "history.csv", "report.html")
_FRONT_FILES = ("front.csv", "front.png")
_COMPILING = ("compiling", "start")  # stages whose pace says nothing of the time left
_SO_FAR = "best-so-far.toml"


def command(
    sources: shared.Inputs,
    seed: shared.Seed = 0,
    out: shared.Out = None,
    current: shared.CurrentOption = None,
    weight: options.Weight = None,
    objective: options.Objective = None,
    limit: options.Limit = None,
    only: options.Only = None,
    freeze: options.Freeze = None,
    bound: options.Bound = None,
    by: Annotated[
        str, typer.Option(metavar="GROUP", help="Thresholds by fabric, speed, tier or port.")
    ] = "fabric",
    condition: options.Conditions = None,
    worst: Annotated[
        bool, typer.Option("--worst", help="Judge by the worst condition, not by the mean.")
    ] = False,
    retune: Annotated[
        bool, typer.Option("--retune", help="Start from the current setting alone.")
    ] = False,
    worth: Annotated[
        str | None,
        typer.Option(metavar="SHARE", help="The least gain worth a change: 1%; 3% with --retune."),
    ] = None,
    share: Annotated[
        str,
        typer.Option(metavar="PART", help="Advise the fewest knobs that give this of the gain."),
    ] = "90%",
    front: Annotated[
        bool, typer.Option("--front", help="Add the front of completion time against queueing.")
    ] = False,
    method: Annotated[
        str,
        typer.Option(
            metavar="NAME", help="gradient, descent, cma, annealing, evolution or random."
        ),
    ] = "gradient",
    effort: Annotated[float, typer.Option(metavar="X", help="Multiplies the number of runs.")] = 1,
    topology: shared.TopologyOption = None,
    traffic: shared.TrafficOption = None,
    as_dcqcn: shared.AsDcqcn = False,
    evidence: shared.Evidence = None,
    join: cluster.Join = None,
    force: shared.Force = False,
    json: shared.Json = False,
) -> None:
    """Find one DCQCN setting for the INPUTs, and say whether it is worth adopting.

    --out writes setting.toml and an HTML report. Ctrl-C keeps the best so far.
    """
    first = cluster.join(join)
    from difffabric import tuning
    from difffabric.batch.grouping import run_concurrently
    from difffabric.batch.processes import by_first
    from difffabric.formats.settings import write_setting
    from difffabric.report.page import compile_recorded_runs

    if front and len(sources) > 1:
        raise typer.BadParameter("a front is for one INPUT", param_hint="--front")
    paths = [out / name for name in (*_FILES, *_FRONT_FILES * front)] if out else []
    by_first(lambda: claim([*paths, out / _SO_FAR] if out else [], force))
    space: dict[str, Any] = {
        "knobs": options.names(only) or None,
        "freeze": options.names(freeze),
        "bounds": options.bounds(bound),
        "seed": seed,
        "effort": effort,
    }
    goal: dict[str, Any] = {
        "weights": [*map(units.number, weight)] if weight else None,
        "objective": options.objective(objective),
        "limits": options.limits(limit),
        "conditions": options.conditions(condition),
        "judge": "worst" if worst else "mean",
        "by": by.lower(),
        "method": method.lower(),
        "share": units.share(share),
    }
    if worth:
        goal["worth"] = units.share(worth)
    loads = [partial(shared.load_input, s, topology, traffic, as_dcqcn, current) for s in sources]
    scenarios = [with_evidence(load(), evidence, load) for load in loads]

    def keep(setting: "Setting") -> None:
        if out and first:
            write_setting(out / _SO_FAR, setting, force=True)

    with _ended_like_ctrl_c(), output.progress("Tuning: compiling") as update:

        def report(done: float, stage: str) -> None:
            if first and stage not in _COMPILING:
                update(done, f"Tuning: {stage}")

        search = partial(tuning.retune if retune else tuning.tune, **space, **goal)
        tasks: list[Any] = [partial(search, scenarios, progress=report, on_best=keep)]
        if first and out:  # on the core that waits for the gradient to compile
            tasks.append(partial(compile_recorded_runs, scenarios))
        tuned, *_ = run_concurrently(tasks)
    if first and out:
        write_setting(out / "setting.toml", tuned.setting, force)
        (out / _SO_FAR).unlink(missing_ok=True)
    if first and not json:
        _show(tuned)
    table = None
    if front and not tuned.interrupted:
        with output.progress("The front") as update:
            table = tuning.front(scenarios[0], **space, also={"tuned": tuned.best}, progress=update)
    if first:
        _finish(tuned, table, seed, out, force, json)


@contextmanager
def _ended_like_ctrl_c() -> Iterator[None]:
    """A scheduler's SIGTERM keeps the best so far too."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    earlier = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, earlier)


def _show(tuned: "Tuned") -> None:
    from difffabric.report.tables import facts
    from difffabric.report.tuning import tables

    for scenario in tuned.scenarios:
        output.show(scenario.name)
        for key, text in facts(scenario).items():
            output.show(f"  {key:<8} {text}")
    for title, table in reversed(tables(tuned).items()):  # the answer ends up nearest the prompt
        output.show_table(table.drop(columns="meaning", errors="ignore"), title)
    output.show(f"\n{tuned.verdict}")
    for line in (*tuned.reasons, *tuned.cautions):
        output.show(f"- {line}")
    output.show(
        f"\n{tuned.runs:,} runs and {tuned.gradients:,} gradients in {tuned.seconds:.0f} s."
    )


def _finish(
    tuned: "Tuned",
    front: "pd.DataFrame | None",
    seed: int,
    out: Path | None,
    force: bool,
    json: bool,
) -> None:
    from difffabric.report import tuning as report

    summary = {"format_version": VERSION, "seed": seed, **tuned.to_dict()}
    summary |= {"iterations": report.training(tuned), "collectives": report.collectives(tuned)}
    if front is not None:
        summary["front"] = best = front[front["on_front"]].drop(columns="on_front")
        if not json:
            columns = ["queue_delay_us", "completion_us", "paused_us", "cost_us", "name"]
            output.show_table(best[columns], "The front")
    written = _write(out, tuned, front, summary, force) if out else []
    if json:
        output.emit(summary | {"written": written})
    elif out:
        output.show(f"Wrote {', '.join(each.name for each in written)} in {out}")
    elif not tuned.keep:
        output.show("--out DIR writes the setting, and a report with the commands that apply it.")
    for result in tuned.after:
        output.fail_unless_finished(result)
    if tuned.interrupted:
        raise typer.Exit(INTERRUPTED)


def _write(
    out: Path, tuned: "Tuned", front: "pd.DataFrame | None", summary: dict[str, Any], force: bool
) -> list[Path]:
    from difffabric.report.canvas import png
    from difffabric.report.page import tuning_page
    from difffabric.report.tuning import plot_front

    write_text(out / "summary.json", output.json_text(summary), force)
    write_csv(out / "history.csv", tuned.history, force)
    write_text(out / "report.html", tuning_page(tuned), force)
    if front is not None:
        write_csv(out / "front.csv", front, force)
        write_bytes(out / "front.png", png(plot_front(front)), force)
    return [out / name for name in (*_FILES, *_FRONT_FILES * (front is not None))]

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
from difffabric.writing import Folder, claim, csv_text

if TYPE_CHECKING:
    import pandas as pd

    from difffabric.control.setting import Setting
    from difffabric.tuning import Tuned

VERSION = 1  # of summary.json, and of the tables beside it
_FILES = ("setting.toml", "summary.json", "history.csv", "report.html")
_FRONT_FILES = ("front.csv", "front.png")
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
    details: shared.Details = False,
    force: shared.Force = False,
    ignore: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Find one DCQCN setting for the INPUTs, and say whether it is worth adopting.

    --out writes setting.toml and an HTML report. Ctrl-C keeps the best so far.
    """
    first = cluster.join(join)
    from difffabric import tuning
    from difffabric.batch.processes import by_first
    from difffabric.batch.spreading import in_background, run_concurrently
    from difffabric.formats.settings import write_setting
    from difffabric.report.page import compile_recorded_run
    from difffabric.tuning.tuner import FIRST_STAGE

    if front and len(sources) > 1:
        raise typer.BadParameter("a front is for one INPUT", param_hint="--front")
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
    loaded = {load: load() for load in loads}
    folder = shared.folder(out, (*_FILES, *_FRONT_FILES * front), force, kin=_FRONT_FILES)
    if folder:
        by_first(partial(claim, [folder.path / _SO_FAR], force, folder.inputs))
    scenarios = [with_evidence(each, evidence, load) for load, each in loaded.items()]

    def keep(setting: "Setting") -> None:
        if out and first:
            write_setting(out / _SO_FAR, setting, force=True)

    has_run = threading.Event()
    with _ended_like_ctrl_c(), output.progress() as update:

        def report(done: float, stage: str) -> None:
            if stage != FIRST_STAGE:
                has_run.set()
            if first:
                update(done, f"Tuning: {stage}")

        def prepare_report() -> None:
            """On the core that waits for the gradient, once it has compiled the runs."""
            if first and out and has_run.wait():
                compile_recorded_run(scenarios[0])

        search = partial(tuning.retune if retune else tuning.tune, **space, **goal)
        try:
            tuning_task = partial(search, scenarios, progress=report, on_best=keep)
            tuned, _ = run_concurrently([tuning_task, prepare_report])
        finally:
            has_run.set()
        table = None
        if front and not tuned.interrupted:
            also, update_front = {"tuned": tuned.best}, partial(report, stage="the front")
            table = tuning.front(scenarios[0], **space, also=also, progress=update_front)
        if not first:
            return
        summary = _summary(tuned, table, seed)
        if out:
            report(1, "writing the report")
            contents = in_background(partial(_contents, tuned, table, summary))
    try:
        written = _write(folder, contents) if folder else []
    finally:  # a full disk must not lose the answer, nor a closed pipe the files
        if not json:
            _show(tuned, table, out, details)
    if json:
        output.emit(summary | {"written": written})
    for result in tuned.after:
        output.fail_unless_finished(result)
    if tuned.interrupted:
        raise typer.Exit(output.INTERRUPTED)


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


def _show(tuned: "Tuned", front: "pd.DataFrame | None", out: Path | None, details: bool) -> None:
    from difffabric.report import tuning as report

    answer = output.wrapped(*tuned.verdict.splitlines())
    if len(changes := report.changes(tuned)):
        answer += ["", *output.table_text(changes[["knob", "before", "after"]]).splitlines()]
    last = f"{tuned.runs:,} runs and {tuned.gradients:,} gradients in {tuned.seconds:.0f} s."
    if out:
        last += f" The evidence and the commands go to {out / 'report.html'}."
    elif not tuned.keep:
        last += " --out DIR writes the setting, and a report with the commands that apply it."
    output.show_screen(answer, [*tuned.cautions, *tuned.reasons], last, details)
    for each in report.sections(tuned) if details else ():
        output.show_table(each.rows.drop(columns="meaning", errors="ignore"), each.title)
    if front is not None:
        output.show_table(report.front_table(front), "The front")


def _summary(tuned: "Tuned", front: "pd.DataFrame | None", seed: int) -> dict[str, Any]:
    from difffabric.report import tuning as report

    summary = {"format_version": VERSION, "seed": seed, **tuned.to_dict()}
    summary |= {"iterations": report.training(tuned), "collectives": report.collectives(tuned)}
    if front is not None:
        summary["front"] = front[front["on_front"]].drop(columns="on_front")
    return summary


def _contents(
    tuned: "Tuned", front: "pd.DataFrame | None", summary: dict[str, Any]
) -> dict[str, str | bytes]:
    from difffabric.formats.settings import setting_text
    from difffabric.report.canvas import png
    from difffabric.report.page import tuning_page
    from difffabric.report.tuning import plot_front

    contents: list[str | bytes] = [setting_text(tuned.setting), output.json_text(summary)]
    contents += [csv_text(tuned.history), tuning_page(tuned)]
    if front is not None:
        contents += [csv_text(front), png(plot_front(front))]
    return dict(zip((*_FILES, *_FRONT_FILES), contents, strict=False))


def _write(folder: Folder, contents: dict[str, str | bytes]) -> list[Path]:
    written = folder.write(contents)
    (folder.path / _SO_FAR).unlink(missing_ok=True)
    return written

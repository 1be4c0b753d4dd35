"""`difffabric verify`: a setting in the user's own ns-3, beside our forecast."""

import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from difffabric.cli import output, shared
from difffabric.writing import csv_text

if TYPE_CHECKING:
    from difffabric.scenario import Scenario

VERSION = 1
_FILES = ("summary.json", "messages.csv")


def command(
    source: shared.Input,
    ns3: Annotated[
        Path, typer.Option("--ns3", metavar="BINARY", help="HPCC's build/scratch/third.")
    ],
    setting: shared.SettingOption = None,
    seed: shared.Seed = 0,
    time_limit: Annotated[
        str, typer.Option(metavar="TIME", help="When to stop ns-3, by the wall clock.")
    ] = "600 s",
    topology: shared.TopologyOption = None,
    traffic: shared.TrafficOption = None,
    as_dcqcn: shared.AsDcqcn = False,
    out: shared.Out = None,
    force: shared.Force = False,
    ignore: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Run a setting in your build of HPCC's ns-3, and set the result beside our forecast.

    --out keeps ns-3's files, and each message's two finish times.
    """
    import numpy as np

    from difffabric import units
    from difffabric.engine.results import SCALARS
    from difffabric.formats.ns3 import run as ns3_run
    from difffabric.simulation import simulate

    limit_s = units.time_us(time_limit, "s") / 1e6
    scenario, notes = _as_in_ns3(shared.load_input(source, topology, traffic, as_dcqcn, setting))
    ns3_run.check(scenario, ns3)
    ns3_files = (*ns3_run.FILES, *ns3_run.OUTPUTS)
    folder = shared.folder(out, (*_FILES, *ns3_files), force)
    with output.progress("Forecasting") as update, tempfile.TemporaryDirectory() as scratch:
        ours = simulate(scenario, seed=seed)
        update(0.5, "Running ns-3")
        work, expected_us = Path(scratch), float(ours.elapsed_us)
        theirs = ns3_run.run_ns3(
            scenario, scenario.setting, ns3, work, expected_us, seed=seed, limit_s=limit_s
        )
        kept = {n: (work / n).read_bytes() for n in ns3_files if folder and (work / n).exists()}

    messages = ours.messages().assign(ns3_finish_us=theirs.finish_us)
    wired = messages[messages["src"] != messages["dst"]]
    errors = (wired["finish_us"] - wired["ns3_finish_us"]).abs()
    errors /= wired["ns3_finish_us"] - wired["start_us"]
    summary: dict[str, Any] = {
        "format_version": VERSION,
        "scenario": scenario.name,
        "seed": seed,
        "setting": scenario.setting,
        "forecast": ours.summary(),
        "ns3": theirs.summary(),
        "message_error_median": errors.median(),
        "message_error_p90": errors.quantile(0.9),
        "notes": notes,
    }
    if folder:
        texts = output.json_text(summary), csv_text(messages.round(3))
        folder.write({**kept, **dict(zip(_FILES, texts, strict=True))})
    if json:
        output.emit(summary | {"finish_us": ours.finish_us, "ns3_finish_us": theirs.finish_us})
    else:
        rows = [_row(name, summary["forecast"][name], summary["ns3"][name]) for name in SCALARS]
        output.show_table(rows, scenario.name)
        if np.isfinite(summary["message_error_p90"]):
            output.show(
                f"\nA message's time is off by {summary['message_error_median']:.1%} at the "
                f"median, and by {summary['message_error_p90']:.1%} at the 90th percentile."
            )
        output.show("\n".join(["Each is one run with random marks; --seed varies them.", *notes]))
    output.fail_unless_finished(theirs)
    output.fail_unless_finished(ours)


def _as_in_ns3(scenario: "Scenario") -> tuple["Scenario", list[str]]:
    """The forecast is of what ns-3 will run. The notes say where that is not the scenario."""
    from difffabric.control.laws import nic_under

    nic, notes = scenario.nic, []
    like = nic.named("hpcc-ns3").replace(
        payload_bytes=nic.payload_bytes,
        acks_pass_pause=nic.acks_pass_pause,
        window_per_pair=nic.window_per_pair,
        window_scales=nic.window_scales,
    )
    if nic_under(like, scenario.setting.law) != nic:
        notes.append(f"Both ran with ns-3's NIC, not with the scenario's {nic.name} profile.")
    if len(scenario.fabric.uplinks) and (scenario.traffic.has_paths or scenario.ecmp_seed):
        notes.append("ns-3 hashes its own ECMP paths, which may differ from the forecast's.")
    return scenario.replace(nic=like), notes


def _row(name: str, forecast: float, measured: float) -> dict[str, Any]:
    known = 0 < measured < float("inf") and forecast < float("inf")
    error = f"{forecast / measured - 1:+.1%}" if known else ""
    return {"figure": name, "forecast": forecast, "ns-3": measured, "error": error}

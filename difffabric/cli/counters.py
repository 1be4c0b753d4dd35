"""`difffabric counters`: two readings of a device's counters, beside the forecast."""

from pathlib import Path
from typing import Annotated

import typer

from difffabric import units
from difffabric.cli import output, shared
from difffabric.errors import InputError


def command(
    source: shared.Input,
    first: Annotated[Path, typer.Argument(metavar="EARLIER", help="A reading of the counters.")],
    second: Annotated[Path, typer.Argument(metavar="LATER", help="Another, of the same device.")],
    device: Annotated[
        str, typer.Option(metavar="NAME", help="The server, host or switch that was read.")
    ],
    elapsed: Annotated[
        str | None,
        typer.Option(metavar="TIME", help="Between the readings, with the traffic repeating."),
    ] = None,
    runs: Annotated[
        float | None, typer.Option(metavar="N", help="Or how often the traffic ran between them.")
    ] = None,
    setting: shared.SettingOption = None,
    priority: Annotated[
        int | None,
        typer.Option(min=0, max=7, metavar="N", help="RoCE's, if not the scenario's or 3."),
    ] = None,
    seeds: Annotated[
        int, typer.Option(min=1, max=100, metavar="N", help="Runs to forecast by.")
    ] = 3,
    seed: shared.Seed = 0,
    topology: shared.TopologyOption = None,
    traffic: shared.TrafficOption = None,
    as_dcqcn: shared.AsDcqcn = False,
    ignore: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Compare two readings of a NIC's or a switch's counters with the forecast."""
    from difffabric.diagnosis.counters import AGREES_WITHIN, compare
    from difffabric.formats.devices.counters import read_counters, rises
    from difffabric.simulation import simulate

    elapsed_us = units.time_us(elapsed, "s") if elapsed else 0
    if bool(elapsed) == bool(runs) or not 0 < (runs or elapsed_us) < float("inf"):
        raise InputError("give either --elapsed or --runs, above 0")
    scenario = shared.load_input(source, topology, traffic, as_dcqcn, setting)
    roce = next(each for each in (priority, scenario.priority, 3) if each is not None)
    measured = rises(*(read_counters(path, roce) for path in (first, second)))
    with output.progress("Forecasting") as update:
        results = []
        for place in range(seeds):
            results.append(simulate(scenario, seed=seed + place))
            update((place + 1) / seeds)
    for result in results:
        output.fail_unless_finished(result)
    counts = [runs or elapsed_us / max(float(each.elapsed_us), 1e-3) for each in results]
    table = compare(results, device, measured, counts)
    if json:
        answer = {"device": device, "agrees": bool(table["agrees"].all()), "counters": table}
        output.emit(answer | {"cautions": scenario.cautions})
        return
    output.show_table(table, f"{device}, over {counts[0]:,.4g} runs of {scenario.name}")
    output.show(
        f"\n{table['agrees'].sum()} of {len(table)} agree: they lie within a factor of "
        f"{AGREES_WITHIN:g} of the forecasts of {seeds} seeds. "
        "Frames are only forecast to rise or not."
    )

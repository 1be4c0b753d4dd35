"""`difffabric sync`: train, compare and serve a parameter server's policy."""

import os
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from difffabric.cli import cluster, shared
from difffabric.errors import InputError, warn
from difffabric.writing import csv_text

if TYPE_CHECKING:
    from difffabric.sync.comparison import Comparison
    from difffabric.sync.env.ledger import Rule
    from difffabric.sync.learning.training import Trained

CHECKPOINT = "checkpoint.safetensors"
_SETTING = "setting.toml"
_TRAINING_FILES = ("history.csv", "training.png")
_COMPARISON_FILES = ("policies.csv", "runs.csv", "comparison.png", "sources.csv")
_SERVED_FILES = ("step_times.csv", "model.safetensors")

Input = Annotated[
    str,
    typer.Argument(
        metavar="INPUT", help="A job's file, or an example such as rlp-paper.", show_default=False
    ),
]
Workers = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="This many workers, for INPUT's own.")
]


app = typer.Typer(
    help="Learn when a parameter server should release its workers.",
    no_args_is_help=True,
    rich_markup_mode=None,
)


@app.command("train")
def train(
    source: Input,
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the policy.")],
    seed: shared.Seed = 0,
    seeds: Annotated[
        int, typer.Option(min=1, max=1024, metavar="N", help="Train several, into DIR/seed-N.")
    ] = 1,
    rounds: Annotated[
        int | None, typer.Option(min=1, max=10**9, metavar="N", help="Train longer or shorter.")
    ] = None,
    runs: Annotated[
        int | None,
        typer.Option(metavar="N", help="Runs in a round: 64, or more on a GPU."),
    ] = None,
    learner: Annotated[str, typer.Option(help="monte-carlo, or the paper's: rlp.")] = "monte-carlo",
    start: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Go on from this policy, or from general.")
    ] = None,
    actions: Annotated[
        str | None, typer.Option(help="all; or paper, the paper's three with every weight 1.")
    ] = None,
    codesign: Annotated[
        bool, typer.Option("--codesign", help="Tune DCQCN too, and write setting.toml.")
    ] = False,
    workers: Workers = None,
    setting: shared.SettingOption = None,
    join: cluster.Join = None,
    force: shared.Force = False,
    ignore: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Learn a policy. After an interruption, the same command resumes."""
    first = cluster.join(join)
    from difffabric import load_job, sync
    from difffabric.sync.learning.policy import FILE

    job = load_job(source, setting=setting)
    job = job.with_workers(workers) if workers else job
    numbers = range(seed, seed + seeds)
    homes = [f"seed-{each}/" * (seeds > 1) for each in numbers]
    names = [home + name for name in (FILE, *[_SETTING] * codesign) for home in homes]
    names += _TRAINING_FILES
    kin = [home + name for name in (FILE, _SETTING) for home in ("", "seed-*/")]
    folder = shared.folder(out, names, force, kin)
    if first and (out / CHECKPOINT).exists():
        shared.note(f"Resuming from {out / CHECKPOINT}")
    with shared.progress() as update:
        trained = sync.train(
            job,
            seed=numbers,
            learner=learner,
            rounds=rounds,
            runs=runs,
            start=sync.Policy.load(start) if start else None,
            actions=actions,
            codesign=codesign,
            checkpoint=out / CHECKPOINT,
            progress=update,
            announce=lambda stage: update(0, stage),
        )
    missed = float(trained.verdicts.missed.mean())
    if not (first and folder):
        return
    files = folder.write(dict(zip(names, _contents(trained), strict=True)))
    (out / CHECKPOINT).unlink()
    if missed:
        warn(
            f"the policy missed the target in {missed:.0%} of its trial runs; "
            "train for more --rounds, lower the learning rate or the target, or raise time_cap"
        )
    if json:
        about = {"job": job.name, "learner": learner, "seeds": trained.seeds, "missed": missed}
        tables = {"verdicts": trained.verdicts, "history": trained.history}
        shared.emit({**about, "settings": trained.settings, **tables, "written": files})
        return
    shared.show(f"Trained on {trained.history.pushes.max():,} pushes a seed.")
    shared.show_table(trained.verdicts, "Mean times on fresh clusters")
    shared.show(f"Wrote {', '.join(map(str, files))}")
    tuned = f" --setting {out / homes[0]}" * codesign
    shared.show(f"Next: difffabric sync compare {source} --policy {out / homes[0]}{tuned}")


def _contents(trained: "Trained") -> list[str | bytes]:
    """In the order of the files' names."""
    from difffabric.formats.settings import setting_text
    from difffabric.report.canvas import png

    return [
        *(policy.to_bytes() for policy in trained.policies),
        *map(setting_text, trained.settings),
        csv_text(trained.history),
        png(trained.plot()),
    ]


@app.command("compare")
def compare(
    source: Input,
    policy: Annotated[
        list[Path] | None,
        typer.Option(metavar="DIR", help="What `sync train` wrote, or general. Repeatable."),
    ] = None,
    workers: Workers = None,
    episodes: Annotated[int, typer.Option(min=1, metavar="N", help="Clusters to run on.")] = 64,
    seed: shared.Seed = 0,
    baseline: Annotated[
        list[str] | None,
        typer.Option(metavar="NAME", help="Only this one, as asp or ssp-3. Repeat it for several."),
    ] = None,
    tuned: Annotated[
        bool, typer.Option(help="Search for each baseline's best rate, parameter and weights.")
    ] = True,
    setting: shared.SettingOption = None,
    join: cluster.Join = None,
    out: shared.Out = None,
    force: shared.Force = False,
    ignore: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Time to the target, for a policy and the fixed protocols, on unseen clusters."""
    first = cluster.join(join)
    from difffabric import load_job, sync
    from difffabric.report.canvas import png

    job = load_job(source, setting=setting)
    job = job.with_workers(workers) if workers else job
    paths = [each for path in policy or () for each in _by_seed(path)]
    policies = {
        "learned" + f"-{place + 1}" * (place > 0): sync.Policy.load(path)
        for place, path in enumerate(paths)
    }
    folder = shared.folder(out, _COMPARISON_FILES, force)
    with shared.progress("Comparing") as update:
        options = {"episodes": episodes, "seed": seed, "tuned": tuned, "progress": update}
        comparison = sync.compare(job, policies, baselines=baseline or None, **options)  # type: ignore[arg-type]
        sources = comparison.sources
    if not first:
        return
    files = []
    if folder:
        contents: list[str | bytes] = [csv_text(comparison.table), csv_text(comparison.runs)]
        contents += [png(comparison.plot()), csv_text(sources)]
        files = folder.write(dict(zip(_COMPARISON_FILES, contents, strict=True)))
    if json:
        shared.emit(comparison.to_dict() | {"written": files})
        return
    _show_comparison(comparison)
    if files:
        shared.show(f"Wrote {', '.join(map(str, files))}")


def _by_seed(path: Path) -> list[Path]:
    """A folder that `--seeds` wrote stands for all its policies."""
    from difffabric.sync.learning.policy import FILE

    several = sorted(path.glob(f"seed-*/{FILE}"), key=lambda each: (len(str(each)), each))
    return several if several and not (path / FILE).exists() else [path]


def _show_comparison(comparison: "Comparison") -> None:
    job, table, learned = comparison.job, comparison.table, comparison.at_best_rates
    shared.show_table(
        table, f"{job.name}, {job.cluster.workers} workers: time to {job.task.target}"
    )
    if learned:
        sources = comparison.sources.set_index("policy").T.reset_index(names="of a run")
        shared.show_table(
            sources, "Where the gain comes from: actions, and times without each kind"
        )
    if (table.reached < 1).any():
        shared.show(f"\nA run that missed the target counts as {job.time_cap_ms:,.4g} ms.")
    if not table.reached.any():
        shared.show("None reached it: ease the target, or raise time_cap.")
    elif headline := comparison.headline():
        shared.show(
            "\nThe learned policy is {:.2f} times as fast as the best baseline, {best} "
            "(95% interval: {:.2f} to {:.2f}).".format(*headline, best=comparison.best())
        )
        shared.show(str(comparison.explanation()))
    elif learned:
        shared.show(
            f"No ratio is given, as it would depend on that cap: {comparison.missed(learned)} of "
            f"the learned runs missed, and {comparison.missed([comparison.best()])} of those of "
            f"the best baseline, {comparison.best()}."
        )


@app.command("serve")
def serve(
    source: Input,
    policy: Annotated[
        Path | None,
        typer.Option(
            metavar="DIR",
            help="What `sync train` wrote. [default: general, or diloco]",
        ),
    ] = None,
    baseline: Annotated[
        str | None,
        typer.Option(
            metavar="NAME", help="A fixed rule instead: ssp-3, k-busy-4+adaptive, diloco."
        ),
    ] = None,
    workers: Workers = None,
    address: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="A Ray cluster to join, or auto; else start one."),
    ] = None,
    gpus: Annotated[float, typer.Option(min=0, metavar="N", help="GPUs for each worker.")] = 0,
    stretch: Annotated[
        float,
        typer.Option(min=0, metavar="X", help="Inject X times INPUT's step times; 0 for none."),
    ] = 1,
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Go on without a worker that is this late.")
    ] = 60,
    seed: shared.Seed = 0,
    out: shared.Out = None,
    force: shared.Force = False,
    ignore: shared.Ignore = None,
    json: shared.Json = False,
) -> None:
    """Train INPUT's task on a real parameter server, with a Ray process for each worker."""
    from difffabric import load_job, sync
    from difffabric.array_files import packed
    from difffabric.sync.ray_server import SHARING_A_GPU

    os.environ.update(SHARING_A_GPU | os.environ)  # the server's GPU may be a worker's too
    job = load_job(source)
    job = job.with_workers(workers) if workers else job
    rule = _rule(policy, baseline or ("diloco" if job.task.is_local and not policy else None))
    folder = shared.folder(out, _SERVED_FILES, force)
    if not timeout > 0:
        raise InputError("--timeout must be above 0")
    with shared.progress("Starting workers") as update:
        served = sync.serve(
            job,
            rule,
            address=address,
            gpus=gpus,
            seed=seed,
            stretch=stretch,
            timeout_ms=1000 * timeout,
            progress=lambda pushes, score: update(
                0, detail=f"{pushes:,} pushes, score {score:.3g}"
            ),
        )
    files = []
    if folder:
        contents: list[str | bytes] = [csv_text(served.steps), packed("model", served.params)]
        files = folder.write(dict(zip(_SERVED_FILES, contents, strict=True)))
    facts = {name: getattr(served, name) for name in ("status", "time_ms", "score", "server_ms")}
    facts |= {"pushes": len(served.steps), "lost": served.lost}
    if json:
        shared.emit({"job": job.name, "reached": served.reached, **facts, "written": files})
    else:
        shared.show_table([facts], f"{job.name}, {job.cluster.workers} workers on Ray")
        shared.show(f"Wrote {', '.join(map(str, files))}" * bool(files))
    if not served.reached:
        shared.note(f"The run did not reach {job.task.target}: {served.status}")
        raise typer.Exit(1)


def _rule(policy: Path | None, baseline: str | None) -> "Rule":
    from difffabric import sync

    if baseline is None:
        return sync.Policy.load(policy or "general")
    if policy is not None:
        raise InputError("give --policy or --baseline, not both")
    release, _, weights = baseline.partition("+")
    name, _, count = release.rpartition("-")
    name, parameter = (name, int(count[:9])) if count.isdecimal() else (release, None)
    return sync.Protocol.named(name, parameter, weights or "constant")

"""`difffabric sync train`: learn when a parameter server should release its workers."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from difffabric.cli import cluster, shared
from difffabric.cli.sync.options import Input, Workers
from difffabric.errors import warn
from difffabric.writing import write_bytes, write_csv

if TYPE_CHECKING:
    from difffabric.sync.env.job import Job
    from difffabric.sync.learning.training import Trained

CHECKPOINT = "checkpoint.safetensors"
_TRAINING_FILES = ("history.csv", "training.png")
_TRIAL_RUNS = 16


def command(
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
        typer.Option(metavar="N", help="Runs in a round: 16, or more on a GPU."),
    ] = None,
    learner: Annotated[str, typer.Option(help="q-lambda, or the paper's: rlp.")] = "q-lambda",
    polish: Annotated[
        bool, typer.Option(help="End q-lambda with evolution strategies on whole runs.")
    ] = False,
    actions: Annotated[
        str | None, typer.Option(help="all, or the paper's three, with every weight 1: paper.")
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
    from difffabric.batch.processes import by_first
    from difffabric.sync.learning.policy import FILE

    job = load_job(source, setting=setting)
    job = job.with_workers(workers) if workers else job
    numbers = range(seed, seed + seeds)
    folders = [out / f"seed-{each}" if seeds > 1 else out for each in numbers]
    files = [each / name for each in folders for name in (FILE, *["setting.toml"] * codesign)]
    files += [out / name for name in _TRAINING_FILES]
    by_first(lambda: shared.claim(out, files, force))
    if first and (out / CHECKPOINT).exists():
        shared.note(f"Resuming from {out / CHECKPOINT}")
    with shared.progress("Training") as update:
        trained = sync.train(
            job,
            seed=numbers,
            learner=learner,
            rounds=rounds,
            runs=runs,
            polish=polish,
            actions=actions,
            codesign=codesign,
            checkpoint=out / CHECKPOINT,
            progress=update,
        )
    missed = _missed_runs(job, trained)
    if not first:
        return
    _write_training(trained, folders, out, force)
    (out / CHECKPOINT).unlink()
    if missed:
        warn(
            f"the policy missed the target in {missed:.0%} of its trial runs; "
            "train for more --rounds, lower the learning rate or the target, or raise time_cap"
        )
    if json:
        about = {"job": job.name, "learner": learner, "seeds": trained.seeds, "missed": missed}
        shared.emit(
            {**about, "settings": trained.settings, "history": trained.history, "written": files}
        )
        return
    shared.show(f"Trained on {trained.history.pushes.max():,} pushes a seed.")
    shared.show(f"Wrote {', '.join(map(str, files))}")
    tuned = f" --setting {folders[0]}" * codesign
    shared.show(f"Next: difffabric sync compare {source} --policy {folders[0]}{tuned}")


def _missed_runs(job: "Job", trained: "Trained") -> float:
    """The share of the finished policies' runs that miss the target, each under its own setting."""
    from difffabric import sync

    jobs = [job.replace(network=job.network.replace(setting=each)) for each in trained.settings]
    trials = [
        sync.compare(each, policy, episodes=_TRIAL_RUNS, baselines=[]).runs.reached.mean()
        for each, policy in zip(jobs or [job] * len(trained.seeds), trained.policies, strict=True)
    ]
    return float(1 - sum(trials) / len(trials))


def _write_training(trained: "Trained", folders: list[Path], out: Path, force: bool) -> None:
    from difffabric.formats.settings import write_setting
    from difffabric.report.canvas import png

    for policy, folder in zip(trained.policies, folders, strict=True):
        policy.save(folder, force)
    for setting, folder in zip(trained.settings, folders, strict=False):
        write_setting(folder / "setting.toml", setting, force)
    history, picture = (out / name for name in _TRAINING_FILES)
    write_csv(history, trained.history, force)
    write_bytes(picture, png(trained.plot()), force)

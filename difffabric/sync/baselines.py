"""The fixed protocols that a policy must beat."""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from difffabric.errors import InputError, unknown
from difffabric.sync.env.episode import Candidate
from difffabric.sync.env.job import Job
from difffabric.sync.env.protocols import LOCAL_NAMES, LocalRule, Protocol

# Of the others, these suit an outer optimizer: they average, or keep staleness low.
_WITH_LOCAL_STEPS = (*LOCAL_NAMES, "k-busy", "k-sync", "k-batch")


class Baseline(NamedTuple):
    """A protocol with its usual parameter, and the others that tuning may choose.

    The search begins at `hint` times the shared rate, which grows with the parameter to the
    `power`: a protocol that averages its gradients wants a larger rate.
    """

    protocol: str
    usual: int | None = None
    choices: tuple[int, ...] = ()
    hint: float = 0.5
    power: float = 0.0
    weights: str = "constant"
    local: LocalRule | None = None  # on a job with local steps

    @property
    def kind(self) -> tuple[str, int | None]:
        """What tuning leaves as it is."""
        return self.protocol, self.usual

    def at(self, learning_rate: float, parameter: int | None) -> Candidate:
        protocol = replace(Protocol.named(self.protocol, parameter, self.weights), local=self.local)
        return Candidate(protocol, learning_rate, parameter)


def catalog(job: Job, names: Iterable[str] | None = None) -> dict[str, Baseline]:
    """Baselines by name: those that suit the job, or those named. Any `ssp-N` is one."""
    workers, is_local = job.cluster.workers, job.task.is_local

    def counts(*shares: float) -> tuple[int, ...]:
        return tuple(sorted({max(round(share * workers), 1) for share in shares}))

    (half,), ks = counts(0.5), counts(0.1, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.85, 1)
    known = {
        "bsp": Baseline("bsp"),
        "asp": Baseline("asp"),
        **{f"ssp-{bound}": Baseline("ssp", bound) for bound in (2, 5, 8)},
        "bsp-mean": Baseline("bsp-mean", hint=2 * workers**0.5),
        "dssp": Baseline("dssp", 3, (1, 3, 10, 30)),
        "k-idle": Baseline("k-idle", half, ks, hint=0.7),
        "k-busy": Baseline("k-busy", half, tuple(sorted({*ks, *counts(0.06, 0.14)})), 0.7, -0.3),
        "k-sync": Baseline("k-sync", half, ks, hint=2 * half**0.5, power=0.5),
        "k-async": Baseline("k-async", half, ks, hint=1.5 * half**0.5, power=1),
        "k-batch": Baseline("k-batch", half, ks, hint=half**0.5, power=0.7),
        "staleness-scaled": Baseline("staleness-scaled", hint=workers / 3),
        "ringmaster": Baseline("ringmaster", half, counts(0.1, 0.2, 0.3, 0.5, 0.7, 1, 2), 1, -0.5),
        "sync-switch": Baseline("sync-switch", 3, (1, 3, 10, 30)),
        "diloco": Baseline("diloco", hint=1),
        "async-local": Baseline("async-local", hint=0.25),
        "delayed-nesterov": Baseline(
            "delayed-nesterov", workers, counts(0.35, 0.5, 0.7, 1, 2), 1, 0.5
        ),
        "quorum": Baseline("quorum", half, ks, hint=0.7, power=0.5),
    }
    if is_local:  # the task's rate is for a mean of all the workers
        known |= {
            "k-busy": known["k-busy"]._replace(hint=0.18),
            "k-sync": known["k-sync"]._replace(hint=0.7),
            "k-batch": known["k-batch"]._replace(hint=0.35),
        }

    def named(name: str) -> Baseline:
        if (bound := name.removeprefix("ssp-")) != name and bound.isdecimal() and int(bound):
            known[name] = Baseline("ssp", int(bound))
        if name not in known:
            raise unknown("baseline", name, known)
        if name in LOCAL_NAMES and not is_local:
            raise InputError(f"{name} is for local steps; give the task an inner_optimizer")
        baseline = known[name]
        local = Protocol.named(baseline.protocol, baseline.usual).local or LocalRule()
        return baseline._replace(local=local if is_local else None)

    usual = _WITH_LOCAL_STEPS if is_local else [name for name in known if name not in LOCAL_NAMES]
    return {name: named(name) for name in (usual if names is None else names)}

"""Fixed synchronization protocols: each is a function from the server's ledger to a decision.

First come those for any job, then those for local steps, then the rules for a gradient's weight.
`Protocol` combines them.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Float, Int

from difffabric.errors import InputError, unknown
from difffabric.sync.env.ledger import NEEDS_LOCAL_STEPS, Decision, Ledger, LocalSteps, Merge

DSSP_SLACK = 12  # the DSSP paper's bound moves between 3 and 15


def bsp(ledger: Ledger) -> Decision:
    """Release all when all are idle. Each gradient is applied as it comes, as in the RLP paper."""
    return Decision(ledger.idle & (ledger.busy == 0))


def bsp_mean(ledger: Ledger) -> Decision:
    """BSP as real systems run it: one update a round, on the mean gradient."""
    return k_async(ledger, ledger.workers)


def asp(ledger: Ledger) -> Decision:
    """Release the sender."""
    return Decision(ledger.is_sender)


def ssp(ledger: Ledger, bound: ArrayLike) -> Decision:
    """Hold workers that are `bound` steps ahead of the slowest."""
    return Decision(ledger.idle & (ledger.steps - ledger.least_steps < bound))


def dssp(ledger: Ledger, bound: ArrayLike) -> Decision:
    """SSP that lets a worker run on while, by recent step times, stopping later wastes less."""
    lead = ledger.steps - ledger.least_steps
    wait_ms = jnp.where((lead == 0) & ledger.present, ledger.turnaround_ms - ledger.age_ms, 0).max()
    runs_on = (wait_ms > ledger.turnaround_ms / 2) & (lead < bound + DSSP_SLACK)
    return Decision(ledger.idle & ((lead < bound) | runs_on))


def k_idle(ledger: Ledger, k: ArrayLike) -> Decision:
    """Apply each gradient as it comes, and release the idle workers once there are `k`."""
    return Decision(ledger.idle & (ledger.idle.sum() >= k))


def k_busy(ledger: Ledger, k: ArrayLike) -> Decision:
    """Apply each gradient as it comes, and release the fastest idle workers until `k` are busy."""
    return Decision(ledger.fastest_idle(k - ledger.busy))


def k_sync(ledger: Ledger, k: ArrayLike) -> Decision:
    """Backup workers: average the first `k` gradients, cancel the rest and restart everyone."""
    k = jnp.minimum(k, ledger.present.sum())
    full = ledger.idle.sum() >= k
    return Decision(jnp.full(ledger.workers, full), 1 / k, full)


def k_async(ledger: Ledger, k: ArrayLike) -> Decision:
    """Average `k` gradients and release their senders; the others carry on."""
    k = jnp.minimum(k, ledger.present.sum())
    full = ledger.idle.sum() >= k
    return Decision(ledger.idle & full, 1 / k, full)


def k_batch(ledger: Ledger, k: ArrayLike) -> Decision:
    """Average every `k` gradients; nobody waits."""
    return Decision(ledger.is_sender, 1 / k, ledger.pushes % k == 0)


def staleness_scaled(ledger: Ledger) -> Decision:
    """ASP with each gradient divided by its staleness, counting itself."""
    return Decision(ledger.is_sender, 1 / (1 + ledger.staleness))


def ringmaster(ledger: Ledger, limit: ArrayLike) -> Decision:
    """ASP that drops a gradient which has missed `limit` updates."""
    fresh = ledger.missed[ledger.sender] < limit
    return Decision(ledger.is_sender, fresh, fresh)


def sync_switch(ledger: Ledger, rounds: ArrayLike) -> Decision:
    """BSP for the first `rounds`, and ASP after."""
    return Decision(ledger.idle & ((ledger.busy == 0) | (ledger.least_steps >= rounds)))


class LocalRule(NamedTuple):
    """A worker takes `steps` times the task's local steps, times its speed over the fastest's to
    the power `by_speed`, times its transfer time over the mean to the power `by_transfer`.

    A `by_speed` of 1 is Dynamic Local Updates (Liu et al. 2024, equation 6).
    """

    steps: ArrayLike = 1.0
    by_speed: ArrayLike = 0.0
    by_transfer: ArrayLike = 0.0
    grace: ArrayLike = 1.0  # the window of a protocol that has one, in steps of the fastest worker

    def __call__(self, ledger: Ledger) -> Int[Array, " worker"]:
        local = _local(ledger)
        known = local.step_ms > 0
        speed = _fastest_ms(local) / local.step_ms
        transfer = (local.transfer_ms + 1e-6) / (local.transfer_ms.mean(where=known) + 1e-6)
        share = speed**self.by_speed * transfer.clip(0.25, 4) ** self.by_transfer
        steps = self.steps * local.usual_steps * jnp.where(known, share, 1)
        return jnp.floor(steps + 0.01).clip(1, 16 * local.usual_steps).astype(int)

    def grace_ms(self, ledger: Ledger) -> Float[Array, ""]:
        return _fastest_ms(_local(ledger)) * self.grace


def diloco(ledger: Ledger) -> Decision:
    """Wait for every worker, and step on the mean (Douillard et al. 2023).

    Here and below, a push is how far a worker has moved, and the server's optimizer is the outer.
    """
    return quorum(ledger, ledger.workers, 0.0)


def async_local(ledger: Ledger) -> Decision:
    """Step on each push as it comes, over the root of the workers, as in Liu et al.'s code."""
    return Decision(ledger.is_sender, ledger.workers**-0.5)


def delayed_nesterov(ledger: Ledger, n: ArrayLike, grace_ms: ArrayLike) -> Decision:
    """Apply each push at once with no momentum, and the momentum at every `n`-th (Liu et al. 2024,
    Algorithm 3 with c = 0). Workers that push within one grace window restart together.
    """
    closes, wait_ms = _window(ledger, 1, grace_ms)
    update = _local(ledger).pending >= n
    return Decision(ledger.idle & closes, 1 / n, update, wait_ms=wait_ms, merge=Merge.EARLY)


def quorum(ledger: Ledger, k: ArrayLike, grace_ms: ArrayLike) -> Decision:
    """Once `k` have pushed, wait a grace window for more, and step on their mean, weighted by their
    local steps. The others carry on.
    """
    (closes, wait_ms), steps = _window(ledger, k, grace_ms), _local(ledger).steps
    weight = steps[ledger.sender] / steps.mean(where=ledger.present)
    return Decision(ledger.idle & closes, weight, closes, wait_ms=wait_ms, merge=Merge.MEAN)


def _window(ledger: Ledger, k: ArrayLike, grace_ms: ArrayLike) -> tuple[Array, Array]:
    """Whether the window that the `k`-th idle worker opened is over, and else how long it has."""
    waited_ms = jnp.where(ledger.idle, ledger.age_ms - ledger.turnaround_ms, -jnp.inf)
    kth = jnp.minimum(k, ledger.workers).astype(int) - 1
    left_ms = grace_ms - jnp.sort(waited_ms, descending=True)[kth]
    closes = jnp.logical_or(left_ms <= 0, ledger.busy == 0)
    return closes, jnp.where(closes, jnp.inf, left_ms)


def _local(ledger: Ledger) -> LocalSteps:
    assert ledger.local
    return ledger.local


def _fastest_ms(local: LocalSteps) -> Float[Array, ""]:
    return jnp.where(local.step_ms > 0, local.step_ms, local.step_ms.max()).min()


class WeightRule(NamedTuple):
    """The log of the weight is `offset`, minus each coefficient times its term.

    The weight is then held to `most`, and multiplied by `factor`.
    """

    offset: float = 0.0
    decay: float = 0.0  # log((pushes + 20) / 200)
    staleness: float = 0.0  # log(1 + staleness) - 1.5
    missed: float = 0.0  # log(1 + the weights that the gradient missed) - 1.5
    norm: float = 0.0  # log(norm / mean norm)
    overlap: float = 0.0  # overlap - mean overlap
    most: float = np.inf
    factor: ArrayLike = 1.0

    def __call__(self, ledger: Ledger) -> Float[Array, ""]:
        log_weight = (
            self.offset
            - self.decay * jnp.log((ledger.pushes + 20) / 200)
            - self.staleness * (jnp.log1p(ledger.staleness) - 1.5)
            - self.missed * (jnp.log1p(ledger.missed[ledger.sender]) - 1.5)
            - self.norm * jnp.nan_to_num(jnp.log(ledger.norm / ledger.mean_norm)).clip(-20, 20)
            - self.overlap * jnp.nan_to_num(ledger.overlap - ledger.mean_overlap)
        )
        return jnp.minimum(jnp.exp(log_weight), self.most) * self.factor


WEIGHT_RULES = {
    "constant": WeightRule(),
    "decaying": WeightRule(offset=-0.36, decay=0.7),
    "staleness": WeightRule(staleness=1.0),
    # Fitted by CMA-ES to ASP's time on `rlp-paper`.
    "adaptive": WeightRule(-0.36, decay=0.7, missed=0.12, norm=0.23, overlap=2.68, most=3.0),
}


_PLAIN = (bsp, bsp_mean, asp, staleness_scaled, diloco, async_local)  # that take no parameter
_FOR_ANY_JOB: tuple[Callable[..., Decision], ...] = (
    *(bsp, bsp_mean, asp, staleness_scaled),
    *(ssp, dssp, k_idle, k_sync, k_async, k_batch, ringmaster, sync_switch, k_busy),
)
_WITH_GRACE = (delayed_nesterov, quorum)
_PROTOCOLS: tuple[Callable[..., Decision], ...] = (*_FOR_ANY_JOB, diloco, async_local, *_WITH_GRACE)
NAMES = tuple(protocol.__name__.replace("_", "-") for protocol in _PROTOCOLS)
LOCAL_NAMES = NAMES[len(_FOR_ANY_JOB) :]

# Each is its counterpart with a count of all the workers.
_COUNTERPARTS = {"asp": "k-busy", "bsp": "k-idle", "bsp-mean": "k-async", "diloco": "quorum"}


class Adjustment(NamedTuple):
    """A constant of a protocol that a policy may move, and the size of a move worth trying."""

    name: str
    unit: float


ADJUSTMENTS = (
    Adjustment("count", 0.3),  # the logarithm of its parameter
    Adjustment("spares", 0.4),
    Adjustment("step", 0.17),  # the logarithm of every weight
    Adjustment("offset", 0.25),  # this and the rest: see `WeightRule`
    Adjustment("overlap", 1.2),
    Adjustment("norm", 0.5),
    Adjustment("missed", 0.4),
)
SPACING = Adjustment("spacing", 0.35)
_LOCAL = (  # see `LocalRule`
    Adjustment("steps", 0.4),  # this and the next: the logarithm
    Adjustment("grace", 0.7),
    Adjustment("by_speed", 0.2),
    Adjustment("by_transfer", 0.12),
)


def adjustments(spaced: bool, local: bool) -> tuple[Adjustment, ...]:
    """For a job with a network, and one with local steps, there are more."""
    return ADJUSTMENTS + (SPACING,) * spaced + _LOCAL * local


class Protocol(eqx.Module):
    """A function above, its parameter, and a rule that multiplies its weights.

    All are held as numbers, so every protocol runs in one compiled program. Under `k_busy`, a
    parameter between two counts alternates between them, and rises by `spares` for each worker that
    is overdue. Other protocols round it: a count that changed within a round would break it up.

    A `rate_factor` stands for that multiple of the job's learning rate. Releases are `spacing`
    times a push's service time apart.

    A protocol with a `local` rule is for jobs with local steps; on those, one with none leaves
    every worker the task's steps.
    """

    which: ArrayLike
    parameter: ArrayLike
    weights: WeightRule = WEIGHT_RULES["constant"]
    spares: ArrayLike = 0.0
    rate_factor: ArrayLike = 1.0
    local: LocalRule | None = None
    spacing: ArrayLike | None = None

    @classmethod
    def named(cls, name: str, parameter: int | None = None, weights: str = "constant") -> Self:
        """As in `named("asp")` or `named("k-sync", 6, weights="decaying")`."""
        if weights not in WEIGHT_RULES:
            raise unknown("weight rule", weights, WEIGHT_RULES)
        if name not in NAMES:
            raise unknown("protocol", name, NAMES)
        plain = _PROTOCOLS[NAMES.index(name)] in _PLAIN
        if plain != (parameter is None) or (parameter is not None and parameter < 1):
            raise InputError(f"{name} takes {'no parameter' if plain else 'a count of 1 or more'}")
        local = (
            LocalRule(by_speed=float(name == "delayed-nesterov")) if name in LOCAL_NAMES else None
        )
        return cls(NAMES.index(name), float(parameter or 0), WEIGHT_RULES[weights], local=local)

    @property
    def adjustments(self) -> tuple[Adjustment, ...]:
        return adjustments(self.spacing is not None, self.local is not None)

    @property
    def name(self) -> str:
        return NAMES[int(self.which)]  # type: ignore[arg-type]

    def adjustable(self, workers: int, spaced: bool) -> Self:
        """The same protocol for so many workers, with a count to lower, and a spacing to raise."""
        same = replace(self, spacing=0.0) if spaced and self.spacing is None else self
        if self.name not in _COUNTERPARTS:
            return same
        return replace(same, which=NAMES.index(_COUNTERPARTS[self.name]), parameter=float(workers))

    def for_workers(self, before: int, now: int) -> Self:
        """A count that was all the workers `before` is all of them `now`."""
        count = self.parameter
        return replace(self, parameter=count + (count == before) * (now - before))

    def adjusted(self, amounts: Float[Array | np.ndarray, " adjustment"]) -> Self:
        """With each of its `adjustments` moved by so many units."""
        by = {each.name: each.unit * amounts[n] for n, each in enumerate(self.adjustments)}
        weights, local = self.weights, self.local
        slopes = {k: getattr(weights, k) + by[k] for k in ("offset", "overlap", "norm", "missed")}
        if local:
            local = LocalRule(
                steps=local.steps * jnp.exp(by["steps"]),
                by_speed=local.by_speed + by["by_speed"],
                by_transfer=local.by_transfer + by["by_transfer"],
                grace=local.grace * jnp.exp(by["grace"]),
            )
        return replace(
            self,
            parameter=self.parameter * jnp.exp(by["count"]),
            spares=self.spares + by["spares"],
            weights=weights._replace(**slopes, factor=weights.factor * jnp.exp(by["step"])),
            local=local,
            spacing=None if self.spacing is None else self.spacing + by["spacing"],
        )

    def __call__(self, ledger: Ledger) -> Decision:
        ledger = ledger._replace(missed=ledger.missed / self.rate_factor)
        in_turn = ledger.pushes * 5 % 8 / 8  # every eighth once in eight pushes, well mixed
        busy = jnp.floor(self.parameter + self.spares * ledger.overdue + in_turn).clip(1)
        count = jnp.round(self.parameter).clip(1)

        local, protocols = self.local, _PROTOCOLS if self.local else _FOR_ANY_JOB
        if local and not ledger.local:
            raise InputError(NEEDS_LOCAL_STEPS)

        def branch(protocol: Callable[..., Decision]) -> Callable[[], Decision]:
            parameters = () if protocol in _PLAIN else (busy if protocol is k_busy else count,)
            grace = (local.grace_ms(ledger),) if local and protocol in _WITH_GRACE else ()
            return lambda: protocol(ledger, *parameters, *grace).as_arrays(ledger)

        decision = jax.lax.switch(self.which, [branch(protocol) for protocol in protocols])
        decision = decision._replace(local_steps=local(ledger)) if local else decision
        if self.spacing is not None:
            decision = decision._replace(spacing_ms=self.spacing * ledger.service_ms)
        return decision._replace(weight=decision.weight * self.weights(ledger) * self.rate_factor)

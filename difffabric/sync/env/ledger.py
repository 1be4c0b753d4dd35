"""What a parameter server knows, and what it can decide. A policy maps one to the other."""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int

from difffabric.errors import InputError

NEEDS_LOCAL_STEPS = "this rule is for local steps; give the task an inner_optimizer"
MAX_LOCAL_STEPS = 10_000
HISTORY = 10  # pushes that the ledger remembers one by one
MEMORY = 32  # pushes that its running means look back over
RECENT = 8  # the same for the conditions, which may change within a run
SLOWNESS_STEPS = 3  # of a worker, that its slowness looks back over
SLOWNESS_FADES = 0.003  # a push, while a worker is held, so that a slow spell is forgotten


class Merge(IntEnum):
    """How the pending gradients make a step, in a job with local steps."""

    SUM = 0  # as in any job
    MEAN = 1  # the step is multiplied by the mean of their weights, however many they are
    EARLY = 2  # each is also applied at once by plain SGD, which the update then takes back


class Decision(NamedTuple):
    """The answer to one gradient.

    Released workers pull the model and compute on it; one that is busy abandons its step. The
    gradient joins the pending ones with `weight`. With `update` the optimizer is given their
    weighted mean, and its step is multiplied by the sum of the weights.

    If every worker would be left idle, all are released, so no policy can deadlock.

    With `spacing_ms`, released workers begin one by one, at least so far apart, and each pulls the
    model as it is then. Pulls that begin together share a link, end together, and push together.

    The rest is for jobs with local steps. `local_steps` is how many each worker takes when it is
    next released; by default the task's. If no gradient comes within `wait_ms`, the idle workers
    are released, after an update unless the `merge` is early.
    """

    release: Bool[Array, " worker"]
    weight: ArrayLike = 1.0
    update: ArrayLike = True
    spacing_ms: ArrayLike | None = None
    local_steps: ArrayLike | None = None
    wait_ms: ArrayLike | None = None
    merge: ArrayLike | None = None

    def as_arrays(self, ledger: "Ledger") -> "Decision":
        """With the fields that the ledger's job has, and no others."""
        weight, update = jnp.asarray(self.weight, float), jnp.asarray(self.update, bool)
        spacing_ms = None if self.spacing_ms is None else jnp.maximum(self.spacing_ms, 0.0)
        plain = Decision(jnp.asarray(self.release, bool), weight, update, spacing_ms)
        if not ledger.local:
            if any(each is not None for each in (self.local_steps, self.wait_ms, self.merge)):
                raise InputError(NEEDS_LOCAL_STEPS)
            return plain
        steps = ledger.local.usual_steps if self.local_steps is None else self.local_steps
        return plain._replace(
            local_steps=jnp.full(ledger.workers, steps).clip(1, MAX_LOCAL_STEPS).astype(int),
            wait_ms=jnp.asarray(jnp.inf if self.wait_ms is None else self.wait_ms, float),
            merge=jnp.asarray(Merge.SUM if self.merge is None else self.merge, int),
        )


def alike(decisions: Sequence[Decision]) -> list[Decision]:
    """With a spacing in all of them if any has one, so that one can be chosen by a number."""
    none = jnp.zeros(()) if any(each.spacing_ms is not None for each in decisions) else None
    return [
        each._replace(spacing_ms=none) if each.spacing_ms is None else each for each in decisions
    ]


class Arrival(NamedTuple):
    """What a server learns from one gradient."""

    sender: ArrayLike
    elapsed_ms: ArrayLike  # since the push before
    loss: ArrayLike  # on the sender's batch
    norm: ArrayLike  # the gradient's length
    overlap: ArrayLike  # from -1 to 1: how far the model has, since the pull, gone its way
    transfer_ms: ArrayLike  # these three: see `Conditions`
    queue_ms: ArrayLike
    cnps: ArrayLike


class Conditions(NamedTuple):
    """What a push tells of the workers and the network."""

    compute_ms: Float[Array, ""]
    transfer_ms: Float[Array, ""]  # the rest of its turnaround: pull, push, and the server's turn
    queue_ms: Float[Array, ""]  # the wait at the switch port that leads to the server
    cnps: Float[Array, ""]  # that the server's NICs sent and received since the push before


class LocalSteps(NamedTuple):
    """What the server knows besides, where workers take local steps."""

    usual_steps: Int[Array, ""]  # the task's
    steps: Int[Array, " worker"]  # that it was last told to take
    step_ms: Float[Array, " worker"]  # that one took it, the last time; 0 until it has pushed
    transfer_ms: Float[Array, " worker"]  # likewise
    pending: Int[Array, ""]  # pushes since the last update, this one included


class Ledger(NamedTuple):
    """What the server knows as a gradient arrives, from arrivals and its own decisions alone."""

    sender: Int[Array, ""]
    pushes: Int[Array, ""]  # this one included
    elapsed_ms: Float[Array, ""]  # this and the next two: see `Arrival`
    norm: Float[Array, ""]
    overlap: Float[Array, ""]
    applied: Float[Array, ""]  # the sum of all weights so far
    idle: Bool[Array, " worker"]  # the sender included
    steps: Int[Array, " worker"]  # gradients received
    age_ms: Float[Array, " worker"]  # since it began; below 0 until a spaced release begins
    turnaround_ms: Float[Array, " worker"]  # from release to arrival, the last time
    behind: Int[Array, " worker"]  # others' pushes since its release
    missed: Float[Array, " worker"]  # the sum of their weights
    losses: Float[Array, " history"]  # as the workers reported them, the newest first
    stalenesses: Float[Array, " history"]
    first_loss: Float[Array, ""]
    mean_loss: Float[Array, ""]
    mean_norm: Float[Array, ""]
    mean_overlap: Float[Array, ""]
    mean_turnaround_ms: Float[Array, ""]
    least_turnaround_ms: Float[Array, ""]
    # The log of a worker's recent turnarounds over those of all workers at the same times.
    # Unlike the turnaround itself, it still holds when congestion has eased since it was measured.
    slowness: Float[Array, " worker"]
    mean_elapsed_ms: Float[Array, ""]
    service_ms: Float[Array, ""]  # for which one push occupies the server, or its links
    slot_ms: Float[Array, ""]  # until a spaced release may next begin
    mean_weight: Float[Array, ""]
    learning_rate: Float[Array, ""]
    recent: Conditions  # running means
    least: Conditions  # of any one push
    local: LocalSteps | None
    absent: Bool[Array, " worker"] | None  # where workers fail: those that are down, and not idle

    @classmethod
    def new(
        cls,
        workers: int,
        learning_rate: ArrayLike = 1.0,
        local_steps: ArrayLike | None = None,
        service_ms: ArrayLike = 0.0,
    ) -> Self:
        """The ledger when all workers have just been released for the first time."""
        zero, count = jnp.zeros((), float), jnp.zeros((), int)
        zeros, counts = jnp.zeros(workers, float), jnp.zeros(workers, int)
        local = None
        if local_steps is not None:
            local = LocalSteps(count + local_steps, counts + local_steps, zeros, zeros, count)
        return cls(
            sender=count,
            pushes=count,
            elapsed_ms=zero,
            norm=zero,
            overlap=zero,
            applied=zero,
            idle=jnp.zeros(workers, bool),
            steps=counts,
            age_ms=zeros,
            turnaround_ms=zeros,
            behind=counts,
            missed=zeros,
            losses=jnp.zeros(HISTORY + 1, float),
            stalenesses=jnp.zeros(HISTORY, float),
            first_loss=zero,
            mean_loss=zero,
            mean_norm=zero,
            mean_overlap=zero,
            mean_turnaround_ms=zero,
            least_turnaround_ms=zero + jnp.inf,
            slowness=zeros,
            mean_elapsed_ms=zero,
            service_ms=jnp.asarray(service_ms, float),
            slot_ms=zero,
            mean_weight=zero + 1,
            learning_rate=jnp.asarray(learning_rate, float),
            recent=Conditions(zero, zero, zero, zero),
            least=Conditions(*[zero + jnp.inf] * 4),
            local=local,
            absent=None,
        )

    @property
    def workers(self) -> int:
        return len(self.idle)

    @property
    def present(self) -> Bool[Array, " worker"]:
        return jnp.ones(self.workers, bool) if self.absent is None else ~self.absent

    @property
    def working(self) -> Bool[Array, " worker"]:
        """Pulling, computing, pushing, or waiting for the server's turn."""
        return self.present & ~self.idle

    @property
    def busy(self) -> Int[Array, ""]:
        return self.working.sum()

    @property
    def least_steps(self) -> Int[Array, ""]:
        """Of any worker that is present."""
        return jnp.where(self.present, self.steps, self.steps.max()).min()

    @property
    def is_sender(self) -> Bool[Array, " worker"]:
        return jnp.arange(self.workers) == self.sender

    @property
    def staleness(self) -> Int[Array, ""]:
        """Others' pushes during the sender's step."""
        return self.behind[self.sender]

    @property
    def overdue(self) -> Int[Array, ""]:
        """How many busy workers have already taken longer than recent steps did."""
        usual_ms = self.recent.compute_ms + self.recent.transfer_ms
        return (self.working & (self.age_ms > usual_ms)).sum()

    def fastest_idle(self, count: ArrayLike) -> Bool[Array, " worker"]:
        """Up to `count` idle workers: the least slow, and among equals the last step's fastest."""
        ahead = jnp.tri(self.workers, k=-1, dtype=bool)
        for key in (self.turnaround_ms, self.slowness):
            ahead = (key < key[:, None]) | (key == key[:, None]) & ahead
        ahead &= self.idle
        return self.idle & (ahead.sum(axis=1) < count)

    def after_arrival(self, arrival: Arrival) -> Self:
        sender, elapsed_ms, loss, norm, overlap, transfer_ms, *link = map(jnp.asarray, arrival)
        is_sender = jnp.arange(self.workers) == sender
        pushes, age_ms = self.pushes + 1, self.age_ms + elapsed_ms
        met = Conditions(jnp.maximum(age_ms[sender] - transfer_ms, 0), transfer_ms, *link)

        def mean(old: Array, new: Array, memory: int = MEMORY) -> Array:
            return old + (new - old) / jnp.minimum(pushes, memory)

        mean_turnaround_ms = mean(self.mean_turnaround_ms, age_ms[sender])
        slowness = self.slowness * (1 - SLOWNESS_FADES * self.idle)
        latest = jnp.log((age_ms[sender] + 1e-9) / (mean_turnaround_ms + 1e-9))
        share = is_sender / jnp.minimum(self.steps + 1, SLOWNESS_STEPS)
        if local := self.local:
            local = local._replace(
                step_ms=jnp.where(is_sender, met.compute_ms / local.steps, local.step_ms),
                transfer_ms=jnp.where(is_sender, transfer_ms, local.transfer_ms),
                pending=local.pending + 1,
            )
        return self._replace(
            local=local,
            sender=sender,
            pushes=pushes,
            elapsed_ms=elapsed_ms,
            norm=norm,
            overlap=overlap,
            idle=self.idle | is_sender,
            steps=self.steps + is_sender,
            age_ms=age_ms,
            turnaround_ms=jnp.where(is_sender, age_ms, self.turnaround_ms),
            behind=self.behind + ~is_sender,
            losses=jnp.append(loss, self.losses[:-1]),
            stalenesses=jnp.append(self.behind[sender].astype(float), self.stalenesses[:-1]),
            first_loss=jnp.where(pushes == 1, loss, self.first_loss),
            mean_loss=mean(self.mean_loss, loss),
            mean_norm=mean(self.mean_norm, norm),
            mean_overlap=mean(self.mean_overlap, overlap),
            mean_turnaround_ms=mean_turnaround_ms,
            least_turnaround_ms=jnp.minimum(self.least_turnaround_ms, age_ms[sender]),
            slowness=slowness + share * (latest - slowness),
            mean_elapsed_ms=mean(self.mean_elapsed_ms, elapsed_ms),
            slot_ms=self.slot_ms - elapsed_ms,
            recent=jax.tree.map(lambda old, new: mean(old, new, RECENT), self.recent, met),
            least=jax.tree.map(jnp.minimum, self.least, met),
        )

    def settle(self, decision: Decision) -> tuple[Self, Decision]:
        """The ledger after a decision, and that decision as it is carried out."""
        decision = decision.as_arrays(self)
        release, weight = decision.release & self.present, jnp.asarray(decision.weight)
        release |= self.idle & ~(release | self.working).any()
        decision = decision._replace(release=release)
        ledger = self._replace(
            applied=self.applied + weight,
            mean_weight=self.mean_weight + (weight - self.mean_weight) / MEMORY,
            missed=self.missed + weight,
        )
        return ledger.after_release(decision, 0.0), decision

    def after_release(self, decision: Decision, waited_ms: Array | float) -> Self:
        """With these workers released, so long after the last arrival."""
        release, begins_ms, slot_ms = decision.release, waited_ms, self.slot_ms
        if decision.spacing_ms is not None:
            first_ms = jnp.maximum(slot_ms, waited_ms)
            begins_ms = first_ms + decision.spacing_ms * (release.cumsum() - 1)
            slot_ms = first_ms + decision.spacing_ms * release.sum()
        pulls = self.yet_to_pull(decision, waited_ms)
        if local := self.local:
            steps = jnp.where(release, jnp.asarray(decision.local_steps), local.steps)
            local = local._replace(
                steps=steps, pending=jnp.where(decision.update, 0, local.pending)
            )
        return self._replace(
            idle=self.idle & ~release,
            age_ms=jnp.where(release, -begins_ms, self.age_ms),
            slot_ms=slot_ms,
            behind=jnp.where(pulls, 0, self.behind),
            missed=jnp.where(pulls, 0, self.missed),
            local=local,
        )

    def yet_to_pull(self, decision: Decision, waited_ms: Array | float) -> Bool[Array, " worker"]:
        """The workers that are released now, or whose spaced release has not begun."""
        if decision.spacing_ms is None:
            return decision.release
        return decision.release | (self.age_ms < -waited_ms)

    def without_waiting(self, last: Decision, stops: ArrayLike) -> Decision:
        """What the server does between arrivals: nothing, unless it `stops` waiting for more."""
        is_early = False if last.merge is None else last.merge == Merge.EARLY
        update = stops & jnp.logical_not(is_early)
        wait_ms = None if last.wait_ms is None else jnp.where(stops, jnp.inf, last.wait_ms)
        last = last._replace(weight=jnp.zeros(()), update=update, wait_ms=wait_ms)
        return last._replace(release=self.idle & stops)


Rule = Callable[[Ledger], Decision]

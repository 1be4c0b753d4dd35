"""What a learned policy may do: adjust a baseline's constants, or choose among listed actions.

A Q-network has an output for each action. In both cases the advantage of a departure is linear in
those outputs, which is all that the learner needs to know.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from difffabric.errors import unknown
from difffabric.sync.env.ledger import Decision, Ledger, Rule, alike
from difffabric.sync.env.protocols import ADJUSTMENTS, SPACING, Adjustment, Protocol

Choices = tuple[Rule, ...]
Actions = Choices | tuple[Adjustment, ...]
Outputs = Float[Array, " action"]

MOST_UNITS = 12.0  # of an adjustment
CURVATURE = 1e-2  # what an output that is one unit off costs in a hold, as a share of the run
FADING = 0.25  # of a listed action's value, in each fit to it
COUNT_DISTANCE, WEIGHT_DISTANCE = 4.0, 0.6  # of a listed action from the baseline, in units

RELEASES: dict[str, Callable[[Ledger], Bool[Array, " worker"]]] = {
    "nobody": lambda ledger: jnp.zeros_like(ledger.idle),
    "sender": lambda ledger: ledger.is_sender,
    "idle": lambda ledger: ledger.idle,
    "everyone": lambda ledger: jnp.ones_like(ledger.idle),
}


@dataclass(frozen=True)
class Action:
    """Apply the gradient with `weight`, where 0 drops it; then release some workers.

    `release` is "nobody", the "sender", all who are "idle", or "everyone", which cancels the steps
    under way. A number releases the fastest idle workers until that many are busy.
    """

    release: str | int
    weight: float = 1.0

    def __post_init__(self) -> None:
        if self.release not in RELEASES and not (
            isinstance(self.release, int) and self.release > 0
        ):
            raise unknown("release", str(self.release), [*RELEASES, "a count above 0"])

    def __call__(self, ledger: Ledger) -> Decision:
        if isinstance(self.release, int):
            release = ledger.fastest_idle(self.release - ledger.busy)
        else:
            release = RELEASES[self.release](ledger)
        return Decision(release, self.weight, self.weight != 0)


PAPER_ACTIONS = (Action("nobody"), Action("sender"), Action("idle"))
NAMED: dict[str, Actions] = {"all": ADJUSTMENTS, "paper": PAPER_ACTIONS}


class Advantage(NamedTuple):
    """That of a departure from the policy, over exploration's mean: `outputs @ slopes + offset`."""

    slopes: Outputs
    offset: Float[Array, ""]


def adjust(baseline: Protocol, ledger: Ledger, best: Outputs, departure: Outputs) -> Decision:
    """The baseline, with its constants moved by the `best` amounts and then by `departure`."""
    within = _bounded(baseline, ledger)
    return baseline.adjusted(within(within(best) + departure))(ledger)


def adjustments_advantage(
    baseline: Protocol, ledger: Ledger, best: Outputs, departure: Outputs
) -> Advantage:
    """The advantage of the amount a is -CURVATURE (a - best)², as in normalized advantage functions
    (Gu et al. 2016). The opposite departure was as likely.
    """
    within = _bounded(baseline, ledger)
    tried, opposite = (within(within(best) + each) for each in (departure, -departure))
    return Advantage(CURVATURE * (tried - opposite), CURVATURE * (opposite**2 - tried**2).sum() / 2)


def _bounded(baseline: Protocol, ledger: Ledger) -> Callable[[Outputs], Outputs]:
    """The count, which comes first, stays between 1 and all the workers; no spacing is negative."""
    count = jnp.maximum(baseline.parameter, 1)
    ends = jnp.log(jnp.array([1, jnp.maximum(ledger.workers, count)]) / count) / ADJUSTMENTS[0].unit
    least = np.array([-MOST_UNITS * (each != SPACING) for each in baseline.adjustments[1:]])
    most = np.full(len(least), MOST_UNITS)
    return lambda amounts: amounts.clip(jnp.append(ends[0], least), jnp.append(ends[1], most))


def choose(
    actions: Choices, baseline: Protocol | None, ledger: Ledger, values: Outputs
) -> Decision:
    """The allowed action of the highest value, less its distance from a `k-busy` baseline."""
    decisions, allowed = options(actions, ledger)
    if baseline:
        busy = (decisions.release | ledger.working).sum(axis=1).clip(1)
        values -= COUNT_DISTANCE * jnp.log(busy / baseline.parameter) ** 2
        values -= WEIGHT_DISTANCE * jnp.abs(decisions.weight / baseline(ledger).weight - 1)
    best = jnp.argmax(jnp.where(allowed, values, -jnp.inf))
    return jax.tree.map(lambda leaf: leaf[best], decisions)


def values_advantage(values: Outputs, departure: Outputs) -> Advantage:
    """The same parabola, in the amounts by which listed actions' values are raised.

    A value fades unless it is renewed: one that lay beyond every departure could never be revised.
    """
    slopes = 2 * CURVATURE * departure
    return Advantage(slopes, -(1 - FADING) * slopes @ values)


def options(actions: Choices, ledger: Ledger) -> tuple[Decision, Bool[Array, " action"]]:
    """Every action's decision, and whether it is allowed: it must leave someone working."""
    (rules, rule_of), weights = releases_of(actions), weights_of(actions)
    decisions = alike([rule(ledger).as_arrays(ledger) for rule in rules])
    each = jax.tree.map(lambda *parts: jnp.stack(parts)[rule_of], *decisions)
    allowed = jnp.array([(one.release | ledger.working).any() for one in decisions])
    each = each._replace(weight=each.weight * weights, update=each.update & (weights != 0))
    return each, (allowed | ~allowed.any())[rule_of]


def releases_of(actions: Choices) -> tuple[list[Rule], np.ndarray]:
    """The distinct rules that are left when every weight is 1, and each action's among them."""
    rules = [Action(each.release) if isinstance(each, Action) else each for each in actions]
    distinct = list(dict.fromkeys(rules))
    return distinct, np.array([distinct.index(rule) for rule in rules])


def weights_of(actions: Choices) -> np.ndarray:
    """A function that is no `Action` chooses its own weight, and counts as 1 here."""
    return np.array([each.weight if isinstance(each, Action) else 1 for each in actions], float)

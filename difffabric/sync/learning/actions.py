"""What a learned policy may do with a gradient: give it a weight, and release some workers."""

from collections.abc import Callable
from dataclasses import dataclass

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool

from difffabric.errors import unknown
from difffabric.sync.env.ledger import Decision, Ledger, Rule

Actions = tuple[Rule, ...]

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


WEIGHTS = tuple(round(2 ** (half / 2), 3) for half in range(-10, 7))  # 1/32 to 8
COUNTS = (2, 3, 4, 5, 6, 8, 10, 12, 16)
ACTIONS = tuple(Action(release, weight) for release in ("idle", *COUNTS) for weight in WEIGHTS)
PAPER_ACTIONS = (Action("nobody"), Action("sender"), Action("idle"))
NAMED = {"all": ACTIONS, "paper": PAPER_ACTIONS}


def releases_of(actions: Actions) -> tuple[list[Rule], np.ndarray]:
    """The distinct rules that are left when every weight is 1, and each action's among them."""
    rules = [Action(each.release) if isinstance(each, Action) else each for each in actions]
    distinct = list(dict.fromkeys(rules))
    return distinct, np.array([distinct.index(rule) for rule in rules])


def weights_of(actions: Actions) -> np.ndarray:
    """A function that is no `Action` chooses its own weight, and counts as 1 here."""
    return np.array([each.weight if isinstance(each, Action) else 1 for each in actions], float)


def slopes_of(actions: Actions) -> np.ndarray:
    """`q_values @ slopes_of(actions)` is each value's slope by the logarithm of the weight, between
    the nearest weights below and above with the same release.
    """
    weights, release = weights_of(actions), releases_of(actions)[1]
    slopes = np.zeros((len(actions), len(actions)))
    for action, weight in enumerate(weights):
        alike = np.flatnonzero(release == release[action])
        alike = alike[np.argsort(weights[alike])].tolist()
        place = alike.index(action)
        below, above = alike[max(place - 1, 0)], alike[min(place + 1, len(alike) - 1)]
        if weights[above] > weights[below]:
            per_log = weight / (weights[above] - weights[below])
            slopes[below, action], slopes[above, action] = -per_log, per_log
    return slopes


def counts_of(actions: Actions) -> np.ndarray:
    """How many workers each action keeps busy; 0 for one that names no count."""
    releases = [getattr(each, "release", None) for each in actions]
    return np.array([release if isinstance(release, int) else 0 for release in releases])

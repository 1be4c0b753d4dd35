"""How Q-learning departs from its best action. One release more or less barely shows in a
return, so each departure in the releases is kept up for some pushes.
"""

from typing import NamedTuple, Self

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int

from difffabric.sync.learning.actions import Actions, counts_of, releases_of, weights_of
from difffabric.sync.learning.learner import epsilon_greedy

DRAWS = 3  # uniform numbers that a push needs, besides one for each action


class Plan(NamedTuple):
    """What a run has committed to."""

    busy: Int[Array, ""]  # the count of workers; 0 for the actions that name none
    release: Int[Array, ""]  # which of the distinct releases a burst repeats
    burst_left: Int[Array, ""]  # pushes

    @classmethod
    def new(cls) -> Self:
        return cls(*jnp.zeros(3, int))


class Exploration(NamedTuple):
    """Every `count_pushes` a run takes the best count of busy workers, or by chance another.
    Among actions that name no count, by chance it repeats one release for up to `burst_pushes`
    (εz-greedy, Dabney et al. 2021). Its weight is always drawn around the best one.
    """

    count_pushes: int = 32
    burst_pushes: int = 6
    burst_chance: float = 0.1  # at a push, times epsilon
    weight_spread: float = 0.6  # in places along the sorted weights
    weight_lean: float = 0.5  # the same, for all of a run, upwards or downwards

    def choose(
        self,
        actions: Actions,
        values: Float[Array, " action"],
        plan: Plan,
        pushes: Array,
        epsilon: Array,
        lean: Array,
        uniform: Float[Array, " draw"],
    ) -> tuple[Int[Array, ""], Plan, Bool[Array, ""]]:
        """The action, the plan after it, and whether it begins a new count or a burst."""
        (count_draw, burst_draw, length_draw), noise = uniform[:DRAWS], uniform[DRAWS:]
        counts, releases = jnp.asarray(counts_of(actions)), jnp.asarray(releases_of(actions)[1])
        count = counts[epsilon_greedy(values, count_draw < epsilon, noise)]
        keeps = (pushes - 1) % self.count_pushes != 0
        count = jnp.where(keeps & _has(values, counts == plan.busy), plan.busy, count)
        values = jnp.where(counts == count, values, -jnp.inf)

        begins = (count == 0) & (plan.burst_left <= 0) & (burst_draw < self.burst_chance * epsilon)
        begins &= len(set(releases_of(actions)[1][counts_of(actions) == 0])) > 1
        release = jnp.where(begins, releases[epsilon_greedy(values, begins, noise)], plan.release)
        left = jnp.where(begins, 1 + (length_draw * self.burst_pushes).astype(int), plan.burst_left)
        bursting = (left > 0) & _has(values, releases == release)
        best = jnp.argmax(jnp.where(bursting & (releases != release), -jnp.inf, values))

        places = jnp.asarray(np.unique(weights_of(actions), return_inverse=True)[1])
        log_odds = (
            -0.5 * ((places - places[best] - lean * self.weight_lean) / self.weight_spread) ** 2
        )
        gumbel = -jnp.log(-jnp.log(noise[::-1]))
        action = jnp.argmax(jnp.where(releases == releases[best], log_odds + gumbel, -jnp.inf))
        return action, Plan(count, release, left - 1), begins | (count != plan.busy)


def _has(values: Array, among: Array) -> Bool[Array, ""]:
    return (among & (values > -jnp.inf)).any()

"""How fast a job's runs usually progress, which is what a moment of waiting costs.

The loss falls fast at first and slowly later. At one fixed price, time would look cheap early in
a run, so that a learner holds workers for nothing, and dear at its end.
"""

from typing import NamedTuple, Self

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float, Int

from difffabric.sync.env.job import State
from difffabric.sync.learning.rewards import Transition

STAGES = 16  # each lasts 1.4 times as many pushes as the one before
MEMORY_STEPS = 5000  # of a stage, that its means look back over
MEMORY_RUNS = 30
LEAST_TIME_PRICE = 0.1  # where the loss stands still, waiting must not be free
SHARE_RANGE = (0.05, 1.0)
SHARE_RATE = 0.025  # of its log, for each run
SHARE_RUNS = 16  # more in a round steady the share, and move it no faster


class Steps(NamedTuple):
    pushes: Int[Array, "..."]
    progress: Float[Array, "..."]
    time: Float[Array, "..."]
    counts: Bool[Array, "..."]  # false once the run has ended

    @classmethod
    def of(cls, step: Transition, counts: Array) -> Self:
        return cls(step.before.pushes, step.progress, step.elapsed_ms / step.push_ms, counts)


class Pace(NamedTuple):
    progress: Float[Array, " stage"]  # of a mean step, in pushes
    time: Float[Array, " stage"]  # of a mean step, over the job's `push_ms`
    steps: Float[Array, " stage"]  # that those means are of
    run_pushes: Float[Array, ""]  # of a mean run
    share: Float[Array, ""]  # of the way from the model's running mean to the model itself

    @classmethod
    def new(cls) -> Self:
        ones = jnp.ones(STAGES)
        return cls(ones, ones, 100 * ones, jnp.asarray(500.0, float), jnp.asarray(0.4, float))

    def priced(self, step: Transition) -> Transition:
        """A loss that falls as the root of the pushes makes the same progress at every push."""
        pushes = step.before.pushes
        time_price = jnp.maximum(self.progress / self.time, LEAST_TIME_PRICE)[_stage(pushes)]
        return step._replace(progress_price=2.0 * (pushes + 20), time_price=time_price)

    def after(self, new: Steps, runs: State) -> Self:
        """With a round's steps, and the runs that it ended, taken in."""
        pushes, progress, time, counts = new
        in_stage = jax.nn.one_hot(_stage(pushes), STAGES) * counts[..., None]
        steps = jnp.minimum(self.steps, MEMORY_STEPS)
        total = steps + in_stage.sum(axis=(0, 1))

        def mean(old: Array, new: Array) -> Array:
            return (steps * old + (in_stage * jnp.nan_to_num(new)[..., None]).sum((0, 1))) / total

        ended = runs.done & ~runs.diverged
        run_pushes = MEMORY_RUNS * self.run_pushes + (ended * runs.ledger.pushes).sum()
        run_pushes /= MEMORY_RUNS + ended.sum()
        means = mean(self.progress, progress), mean(self.time, time)
        return type(self)(*means, total, run_pushes, self.share)

    def calibrated(self, runs: State, leans: Float[Array, " run"], done: Array) -> Self:
        """If the runs that leaned to larger weights were the longer ones, count noise for more.

        The Q-network then comes to prefer smaller weights, until neither lean is the better.
        """
        longer = jnp.where(runs.diverged, 1, jnp.log(runs.ledger.pushes / self.run_pushes))
        rate = SHARE_RATE * (1 - 0.7 * done) * min(SHARE_RUNS / len(leans), 1)
        change = rate * (runs.done * leans * longer.clip(-1, 1)).sum()
        return self._replace(share=(self.share * jnp.exp(change)).clip(*SHARE_RANGE))


def _stage(pushes: Array) -> Int[Array, "..."]:
    return jnp.minimum(2 * jnp.log2(pushes / 20 + 1), STAGES - 1).astype(int)

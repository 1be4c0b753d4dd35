"""A bound on the stable gradient's backward pass.

Where marks are steep, senders and queues are unstable about their path, and a derivative grows
exponentially with the run's length, though the cost hardly moves. No fixed fading holds every law
and setting. So after each chunk of steps, the backward pass asks how much the loss would change, by
its present slopes, if that chunk's movement of rates and queues were undone, or if a knob were
doubled for that chunk alone. That effect is seldom truly more than the loss itself. Where it is,
the slopes are scaled down, and the bound is halved.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array

from difffabric.engine.types import Count, Run, Scalar

_MOST = 20.0  # times the loss: the bound falls with each chunk's effect, so that their sum is less
_LEAST = 0.3  # of the loss, over all chunks together: the bound falls no further
# The state's loops of feedback. Slopes by the rest of a run only ever add up.
_LOOPS = (
    *("rates", "queues", "backlog", "trunk_queues", "ingress", "acks", "history", "turn"),
    *("delivered", "counters"),
)


class Bound(NamedTuple):
    """Slopes are a `Run`, with a plain 0 for each array that has none."""

    most: Scalar
    least: Scalar
    chunks: Count

    @classmethod
    def of(cls, ended: Run, slopes: Run, chunks: Count) -> Self | None:
        """The loss's size is its change, were all that it reads to double."""
        if ended.state.gradient != "stable":
            return None
        finish = slopes.progress.finish if slopes.progress else slopes.finish
        assert finish
        figures, by_figure = map(_figures, (ended, slopes))
        size = _effect(figures, by_figure) + jnp.abs(finish.us).sum() * ended.state.now.total_us
        return cls(size, _LEAST * size / chunks, chunks)

    def held(
        self, runs: tuple[Run, Run], slopes: tuple[Run, Run], more: Any
    ) -> tuple[Self, Run, Any]:
        """`runs` and `slopes` are from before a chunk and after it, and `more` is what it added to
        the slopes by the model. The answer has the next bound, and the first and last within this.
        """
        (slope, later), (start, end) = slopes, runs
        was, now, by_state = _flat([_moving(each) for each in (start, end, slope)])[1]
        leaf, (knobs, *by_knob) = _flat([_knobs(each) for each in (start, slope, later)])
        was, now, knobs = (jnp.where(jnp.isfinite(each), each, 0) for each in (was, now, knobs))
        of_state = (jnp.abs(by_state) * (jnp.abs(now - was) + jnp.abs(was) / self.chunks)).sum()
        of_knobs = jnp.zeros(leaf.max(initial=0) + 1).at[leaf].add(knobs * jnp.subtract(*by_knob))
        effect = jnp.maximum(of_state, jnp.abs(of_knobs).max())
        share = jnp.where(effect <= self.most, 1, jnp.nan_to_num(self.most / effect))

        def scaled(tree: Any) -> Any:
            return _each_slope(lambda each: jnp.where(share > 0, share * each, 0), tree)

        def with_added_scaled(now: Any, before: Any) -> Any:
            return _each_slope(lambda now, before: before + scaled(now - before), now, before)

        state, steering = slope.state, slope.steering
        state = state.replace(**{name: scaled(getattr(state, name)) for name in _LOOPS})
        law, control = with_added_scaled(*((s.law, s.control) for s in (state, later.state)))
        if steering:
            steering = with_added_scaled(steering, later.steering).replace(
                memory=scaled(steering.memory), answers=scaled(steering.answers)
            )
            control = scaled(state.control)
        slope = slope.replace(state=state.replace(law=law, control=control), steering=steering)
        most = jnp.where(share < 1, self.most / 2, self.most - effect / _MOST)
        return self._replace(most=jnp.maximum(most, self.least)), slope, scaled(more)


def _figures(run: Run) -> Any:
    losses = run.state.losses
    return run.totals, run.state.peak_bytes, run.series, losses and losses.dropped_bytes


def _moving(run: Run) -> Any:
    state = run.state
    moving = state.rates, state.delivered, state.ingress.held, state.turn
    return moving, run.steering and run.steering.memory


def _knobs(run: Run) -> Any:
    steering, state = run.steering, run.state
    return state.law, (steering.controller, steering.setting) if steering else state.control


def _each_slope(function: Callable[..., Array], *trees: Any) -> Any:
    return jax.tree.map(lambda *x: function(*x) if isinstance(x[0], jax.Array) else 0.0, *trees)


def _flat(trees: list[Any]) -> tuple[np.ndarray, list[Array]]:
    """Each tree as one vector, and each entry's leaf, since a sum by leaf would compile a kernel.

    The last tree holds slopes. Leaves that have none are left out.
    """
    leaves = zip(*map(jax.tree.leaves, trees), strict=True)
    kept = [each for each in leaves if isinstance(each[-1], jax.Array)]
    vectors = [
        jnp.concatenate([jnp.zeros(0), *(each[n].ravel() for each in kept)])
        for n in range(len(trees))
    ]
    return np.arange(len(kept)).repeat([each[0].size for each in kept]), vectors


def _effect(changes: Any, slopes: Any) -> Array:
    pairs = zip(jax.tree.leaves(changes), jax.tree.leaves(slopes), strict=True)
    return sum((jnp.abs(a * b).sum() for a, b in pairs), jnp.zeros(()))

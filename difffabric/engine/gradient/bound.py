"""A bound on the stable gradient's backward pass.

Where marks are steep, senders and queues are unstable about their path, and a derivative grows
exponentially with the run's length, though the cost hardly moves. No fixed fading holds every law
and setting. So after each chunk of steps, the backward pass asks how much the loss would change, by
its present slopes, if that chunk's movement of rates and queues were undone, or if a knob were
doubled for that chunk alone. That effect is seldom truly more than the loss itself. Where it is,
the slopes are scaled down, and the bound is halved.
"""

from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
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
        figures, by_figure = ((r.totals, r.state.peak_bytes, r.series) for r in (ended, slopes))
        size = _effect(figures, by_figure) + jnp.abs(finish.us).sum() * ended.state.now.total_us
        return cls(size, _LEAST * size / chunks, chunks)

    def held(
        self, runs: tuple[Run, Run], slopes: tuple[Run, Run], more: Any
    ) -> tuple[Self, Run, Any]:
        """`runs` and `slopes` are from before a chunk and after it, and `more` is what it added to
        the slopes by the model. The answer has the next bound, and the first and last within this.
        """
        (slope, later), moving = slopes, (_finite(_moving(run)) for run in runs)
        moved = jax.tree.map(lambda a, b: jnp.abs(b - a) + jnp.abs(a) / self.chunks, *moving)
        by_knob = jax.tree.map(
            lambda knob, now, then: jnp.abs(jnp.sum(knob * (now - then))),
            _finite(_knobs(runs[0])),
            *map(_knobs, slopes),
        )
        effect = jnp.stack([_effect(moved, _moving(slope)), *jax.tree.leaves(by_knob)]).max()
        share = jnp.where(effect <= self.most, 1, jnp.nan_to_num(self.most / effect))

        def scaled(tree: Any) -> Any:
            return jax.tree.map(lambda each: jnp.where(share > 0, share * each, 0), tree)

        def with_added_scaled(now: Any, before: Any) -> Any:
            added = scaled(jax.tree.map(jnp.subtract, now, before))
            return jax.tree.map(jnp.add, before, added)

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


def _moving(run: Run) -> Any:
    state = run.state
    moving = state.rates, state.delivered, state.ingress.held, state.turn
    return moving, run.steering and run.steering.memory


def _knobs(run: Run) -> Any:
    steering, state = run.steering, run.state
    return state.law, (steering.controller, steering.setting) if steering else state.control


def _finite(tree: Any) -> Any:
    """With 0 for flags, counts, keys and infinities, which have no slope."""

    def of(leaf: Array) -> Any:
        is_float = jnp.issubdtype(jnp.result_type(leaf), jnp.floating)
        return jnp.where(jnp.isfinite(leaf), leaf, 0) if is_float else 0.0

    return jax.tree.map(of, tree)


def _effect(changes: Any, slopes: Any) -> Array:
    pairs = zip(jax.tree.leaves(changes), jax.tree.leaves(slopes), strict=True)
    return sum((jnp.abs(a * b).sum() for a, b in pairs), jnp.zeros(()))

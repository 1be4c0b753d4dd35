"""Co-design: each round steps the DCQCN knobs on the policy's traffic, and the policy on them."""

from dataclasses import replace
from functools import partial
from itertools import compress
from typing import NamedTuple, Self

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray, PyTree

from difffabric.control.setting import Setting
from difffabric.engine import loop
from difffabric.engine.build import build, per_port
from difffabric.engine.types import Model
from difffabric.errors import InputError
from difffabric.sync.env import episode
from difffabric.sync.env import job as env
from difffabric.sync.env.episode import TUNING_EPISODES, Purpose, Push
from difffabric.sync.env.fabric_network import FabricNetwork
from difffabric.sync.env.job import Job, State
from difffabric.sync.env.ledger import Rule
from difffabric.sync.env.workers import ARRIVED, COMPUTING, PULLING, PUSHING
from difffabric.sync.learning.learner import Learner, Tally
from difffabric.sync.learning.monte_carlo import Learning, MonteCarlo
from difffabric.traffic.graph import Traffic
from difffabric.tuning.problem import JOB_TOLERANCE
from difffabric.tuning.space import Space
from difffabric.tuning.verdict import other_traffic

KNOB_RATE = 0.05  # of Adam, on the normalized gradient, where each knob's range is 0 to 1
REPLAYED_PUSHES = 64
_ON_THE_WAY, _GUARD_DRAWS = 4, 8
_NOTHING = 1.0  # bytes of a replayed step that its worker never took


class Replay(NamedTuple):
    """Each worker's pulls and pushes in a chain, whose sizes and gaps are filled in from a run."""

    model: Model
    ids: Int[Array, "step 2 worker shard"]  # of the messages; any background traffic follows

    @classmethod
    def of(cls, network: FabricNetwork, pushes: int) -> Self:
        site = network.site
        steps, once = -(-2 * pushes // site.workers), site.exchange
        ids = np.arange(steps * len(once)).reshape(2 * steps, site.workers, -1)
        before = np.repeat(ids[:-1], ids.shape[-1], axis=1).reshape(-1, ids.shape[-1])
        after = [()] * ids[0].size + before.tolist()
        src, dst, size, pair = (
            np.tile(each, steps) for each in (once.src, once.dst, once.bytes, once.queue_pair)
        )
        parts = [Traffic.of(src, dst, size, after=after, queue_pair=pair), site.background]
        model = build(site.scenario(Traffic.merge([each for each in parts if each is not None])))
        return cls(model, jnp.asarray(ids.reshape(steps, 2, site.workers, -1)))

    def filled(self, log: Push) -> tuple[Model, Float[Array, " worker"]]:
        """The workers hold and compute for as long as they did. Also: each one's sum of that."""
        steps, _, workers, _ = shape = self.ids.shape
        entered_ms = log.entered_ms[jnp.arange(len(log.sender)), :, log.sender]
        sends = (log.sender[:, None] == jnp.arange(workers)) & log.counts[:, None]
        place = jnp.where(log.counts, (sends * sends.cumsum(axis=0)).sum(axis=1) - 1, steps)
        times_ms = jnp.zeros((steps, workers, 4)).at[place, log.sender].set(entered_ms, mode="drop")
        taken = jnp.arange(steps)[:, None] < sends.sum(axis=0)
        began_ms = jnp.full(
            (1, workers), jnp.where(log.counts, entered_ms[:, PULLING], jnp.inf).min()
        )
        held_ms = times_ms[..., PULLING] - jnp.concatenate([began_ms, times_ms[:-1, :, ARRIVED]])
        compute_ms = times_ms[..., PUSHING] - times_ms[..., COMPUTING]
        gap_us = jnp.where(taken[:, None], 1000 * jnp.stack([held_ms, compute_ms], axis=1), 0)

        schedule, count = self.model.schedule, self.ids.size
        size = jnp.where(taken[:, None, :, None], schedule.bytes[:count].reshape(shape), _NOTHING)
        gaps = jnp.broadcast_to(gap_us[..., None], shape)
        schedule = replace(
            schedule,
            bytes=schedule.bytes.at[:count].set(size.ravel()),
            gap_us=schedule.gap_us.at[:count].set(gaps.ravel()),
        )
        off_network_us = gap_us.sum(axis=(0, 1))
        limit_us = self.model.limit_us + off_network_us.max()
        return self.model._replace(schedule=schedule, limit_us=limit_us), off_network_us

    def network_us(self, log: Push, setting: Setting, mode: str = "smooth") -> Float[Array, ""]:
        """The time that all the workers together spend in pulls and pushes."""
        model, off_network_us = self.filled(log)
        finish_us = loop.run(model, setting, 0, mode).finish_us[: self.ids.size]
        last_us = finish_us.reshape(self.ids.shape)[-1, 1].mean(axis=-1)
        return (last_us - off_network_us).sum()


class Design(NamedTuple):
    learning: Learning
    point: Float[Array, " knob"]
    optimizer: optax.OptState


class CoDesign(Learner):
    learner: MonteCarlo
    replay: Replay
    start: Float[Array, " knob"]
    space: Space = eqx.field(static=True)

    @classmethod
    def of(cls, job: Job, learner: Learner) -> Self:
        network = job.network
        if not (isinstance(network, FabricNetwork) and isinstance(learner, MonteCarlo)):
            raise InputError("co-design needs a job on a fabric, and the learner monte-carlo")
        scenario = network.scenario
        space = Space.of([scenario], freeze=["clamp_target"], by=scenario.setting.by)
        start = jnp.asarray(space.encode(scenario.setting), float)
        replay = Replay.of(network, REPLAYED_PUSHES)
        return cls(learner.agent, learner.reward, learner, replay, start, space)

    def init(self, job: Job, params: PyTree, key: PRNGKeyArray) -> Design:
        optimizer = optax.adam(KNOB_RATE).init(self.start)
        return Design(self.learner.init(job, params, key), self.start, optimizer)

    def params(self, learning: Design) -> PyTree:
        return self.learner.params(learning.learning)

    def learned(self, learning: Design) -> PyTree:
        return self.learner.learned(learning.learning), learning.point

    def round(
        self, job: Job, learning: Design, key: PRNGKeyArray, done: Array
    ) -> tuple[Design, Tally]:
        inner, point, optimizer = learning
        job = under(job, self.space.decode(point))
        inner, tally = self.learner.round(job, inner, key, done)
        log = self._stretch(job, inner, jax.random.fold_in(key, 1))

        def network_us(point: Array) -> Array:
            setting = per_port(self.space.scenarios[0], self.space.decode(point))
            return self.replay.network_us(log, setting)

        gradient = jnp.nan_to_num(jax.grad(network_us)(point), posinf=0, neginf=0)
        direction = gradient / (jnp.linalg.norm(gradient) + 1e-12)
        change, optimizer = optax.adam(KNOB_RATE * (1 - done)).update(direction, optimizer)
        return Design(inner, jnp.clip(point + change, 0, 1), optimizer), tally

    def _stretch(self, job: Job, learning: Learning, key: PRNGKeyArray) -> Push:
        """Some pushes of a run of the policy, from a random point of it."""
        policy = partial(self.agent.decide, self.learner.params(learning), self.learner.baseline)
        room = jnp.maximum(learning.usual[0].pushes[0] - REPLAYED_PUSHES, 0)
        skipped = (room * jax.random.uniform(key)).astype(int)

        def push(number: Array, carry: tuple[State, Push]) -> tuple[State, Push]:
            after, row = Push.made(job, policy, carry[0])
            place = jnp.maximum(number - skipped, 0)
            return after, jax.tree.map(lambda log, new: log.at[place].set(new), carry[1], row)

        start = env.reset(job, key)
        row = jax.eval_shape(lambda: Push.made(job, policy, start)[1])
        blank = jax.tree.map(lambda x: jnp.zeros((REPLAYED_PUSHES, *x.shape), x.dtype), row)
        return jax.lax.fori_loop(0, skipped + REPLAYED_PUSHES, push, (start, blank))[1]

    def choose(self, job: Job, design: Design, policy: Rule, seed: int) -> Setting:
        """Of the job's own setting and some on the way to the designed one, that under which the
        policy is fastest. One that slows the fabric's other traffic is left out.
        """
        scenario = self.space.scenarios[0]
        way = np.linspace(np.asarray(self.start), np.asarray(design.point, float), _ON_THE_WAY + 1)
        settings = [*map(self.space.snap, way[1:])]
        slowed = other_traffic(scenario, settings, _GUARD_DRAWS, np.random.default_rng(seed))
        keys = Purpose.TUNING.keys(seed, TUNING_EPISODES)
        return min(
            (scenario.setting, *compress(settings, slowed <= JOB_TOLERANCE)),
            key=lambda setting: episode.run_all(under(job, setting), policy, keys).time_ms.mean(),
        )


def under(job: Job, setting: Setting) -> Job:
    return eqx.tree_at(lambda job: job.network.setting, job, setting)

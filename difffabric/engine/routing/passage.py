"""One step's bytes on their way through the trunks, a hop at a time."""

import jax
import jax.numpy as jnp

from difffabric.engine.indexing import segment_sum, take
from difffabric.engine.network import PerPort
from difffabric.engine.routing.adaptive import shortest_queue_shares
from difffabric.engine.routing.trunks import ByHop, PerLane, PerTrunk, Trunks
from difffabric.fabric.trunks import NONE
from difffabric.fusion import fusion_barrier
from difffabric.pytree import Pytree

TRACE_BYTES = 1e-3  # added to each part of a whole, so that nothing at all divides evenly


class Passage(Pytree):
    trunks: Trunks
    left: PerLane  # old bytes that were served, and new ones that did not queue
    stayed: PerLane
    trunk_stayed: PerTrunk

    def split(self, hop: int, arriving: ByHop, excess: PerPort) -> tuple[PerPort, PerLane]:
        """What arrives at each port, and at each of this hop's lanes.

        A trunk's bytes are at the switches that the hop before led them to, and each switch splits
        its own. `excess` is what a port would hold after the step, or less than 0 if it has room.
        """
        trunks, ports = self.trunks, len(excess)
        (earlier, feeding), (_, lanes) = trunks.at(hop - 1), trunks.at(hop)
        if not len(lanes.port):
            return arriving[:ports], lanes.even
        at_outlet = segment_sum(feeding.outlet, self.left[earlier], trunks.outlets) + TRACE_BYTES
        weight = take(at_outlet, lanes.inlet) * lanes.even
        whole = jnp.maximum(segment_sum(lanes.trunk, weight, trunks.count), TRACE_BYTES / 2)
        entering = weight * take(arriving[ports:] / whole, lanes.trunk)

        choices = trunks.choices[hop]
        if len(choices) > 1:
            groups, real = choices.shape[1], choices != NONE
            at_group = segment_sum(lanes.group, entering, groups)
            shares = shortest_queue_shares(take(excess, real * choices), real, at_group)
            share = take(shares.ravel(), lanes.place * groups + lanes.group)
            entering *= jnp.where(trunks.adaptive, share / lanes.even, 1)
        entering = fusion_barrier(entering)
        return arriving[:ports] + segment_sum(lanes.port, entering, ports), entering

    def join(self, hop: int, entering: PerLane, staying: PerPort) -> tuple["Passage", ByHop]:
        """Given the share of new bytes that queues at each port: that at each trunk too."""
        trunks, (span, lanes) = self.trunks, self.trunks.at(hop)
        stayed = entering * take(staying, lanes.port)
        whole, part = (segment_sum(lanes.trunk, x, trunks.count) for x in (entering, stayed))
        after = self.replace(
            left=self.left.at[span].add(entering - stayed),
            stayed=self.stayed.at[span].set(stayed),
            trunk_stayed=self.trunk_stayed + part,
        )
        share = jnp.where(part >= whole, part > 0, part / jnp.maximum(whole, TRACE_BYTES))
        return after, jnp.append(staying, share)

    def mean_by_hop(self, per_port: PerPort) -> ByHop:
        """With each trunk's mean over the bytes that left it."""
        means = self.trunks.mean(self.trunks.of_ports(per_port), self.left + TRACE_BYTES)
        return jnp.append(per_port, means)

    def max_by_hop(self, per_port: PerPort) -> ByHop:
        """With each trunk's largest among the ports by which bytes left it."""
        used = jax.lax.stop_gradient(self.left) > 1
        return jnp.append(per_port, self.trunks.max(used * self.trunks.of_ports(per_port)))

    def held_by_lane(self, held: ByHop, lane_bytes: PerLane, before: PerLane) -> PerLane:
        """For PFC: the bytes of each lane that the next switch now holds.

        `held` is what the connections of each trunk have at their next hop. Where a trunk leads to
        several switches, the next trunk's lanes tell how much is in each. The ports into a switch
        share that as they shared what it held and what it was sent.
        """
        trunks, lanes = self.trunks, self.trunks.lanes
        at_outlet = segment_sum(trunks.sole_outlet, held[-trunks.count :], trunks.outlets)
        at_outlet += segment_sum(lanes.inlet, lane_bytes, trunks.outlets)
        part = before + self.left + TRACE_BYTES
        whole = jnp.maximum(segment_sum(lanes.outlet, part, trunks.outlets), TRACE_BYTES)
        return part * take(at_outlet / whole, lanes.outlet)

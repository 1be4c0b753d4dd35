"""A setting as DCQCN's three laws read it, on one kind of NIC."""

from __future__ import annotations

from typing import TYPE_CHECKING, Self

import jax.numpy as jnp
from jaxtyping import Array, Float

from difffabric.control.law import RateLaw
from difffabric.control.nic import Behaviours
from difffabric.pytree import Pytree, static

if TYPE_CHECKING:
    from difffabric.control.setting import Setting

Value = Float[Array, "*connection"]  # by connection where NICs differ
_NEVER_BYTES = 1e30


class Parameters(Pytree):
    log_keep: Value  # log(1 - g)
    alpha_us: Value
    cut_us: Value
    increase_us: Value
    recovery_steps: Value
    ai_mbps: Value
    hai_mbps: Value
    floor_mbps: Value
    clamp: Value
    gap_us: Value
    increase_bytes: Value
    first_alpha: Value
    first_mbps: Value
    cut_gain: Value  # a cut takes this times alpha of the rate
    least_kept: Value
    nic: Behaviours = static()

    @classmethod
    def of(cls, setting: Setting, nic: Behaviours, *, whole: bool = False) -> Self:
        """With `whole`, counts are rounded and timers cut to microseconds, as NICs hold them."""

        def count(value: Value) -> Value:
            return jnp.round(value) if whole else jnp.asarray(value)

        def timer(value: Value) -> Value:
            return jnp.floor(value + 1e-3) if whole else jnp.asarray(value)

        def own(value: Value, in_ns3: float, acts: bool = nic.shapes_cuts) -> Value:
            return jnp.asarray(value if acts else in_ns3, float)

        return cls(
            log_keep=jnp.log1p(-jnp.where(setting.g < 1, setting.g, 1 - 1e-7)),
            alpha_us=timer(setting.alpha_interval_us),
            cut_us=timer(setting.decrease_interval_us),
            increase_us=timer(setting.increase_timer_us),
            recovery_steps=count(setting.fast_recovery_steps),
            ai_mbps=jnp.asarray(setting.ai_mbps),
            hai_mbps=jnp.asarray(setting.hai_mbps),
            floor_mbps=jnp.asarray(setting.min_rate_mbps),
            clamp=count(setting.clamp_target),
            gap_us=own(timer(setting.min_time_between_cnps), 0, nic.limits_cnps),
            increase_bytes=own(64 * setting.rpg_byte_reset, _NEVER_BYTES, nic.byte_counter),
            first_alpha=own(setting.initial_alpha_value / 1024, 1),
            first_mbps=own(setting.rate_to_set_on_first_cnp, 0),
            cut_gain=own(2 ** (10 - count(setting.rpg_gd)), 0.5),
            least_kept=own(setting.rpg_min_dec_fac / 100, 0.5),
            nic=nic,
        )


class Dcqcn(RateLaw):
    """What its forms share."""

    reads_rtt = False
    independent = sleeps = knobs_by_nic = True

    def configure(self, setting: Setting, nic: Behaviours) -> Parameters:
        return Parameters.of(setting, nic, whole=not self.smooth)

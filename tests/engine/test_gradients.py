import jax
import numpy as np
import pytest
import small
from compiles import quick_jit

from difffabric import Setting, load, simulate
from difffabric.control.knobs import KNOBS

# Off every kink: whole-number knobs interpolate, and thresholds lie within the queue's reach.
INSIDE = {
    "g": 0.03,
    "alpha_interval_us": 11.3,
    "decrease_interval_us": 17.7,
    "increase_timer_us": 33.1,
    "fast_recovery_steps": 1.4,
    "ai_mbps": 700,
    "hai_mbps": 2100,
    "min_rate_mbps": 9000,
    "clamp_target": 0.3,
    "kmin_kb": 53,
    "kmax_kb": 470,
    "pmax": 0.17,
    "min_time_between_cnps": 6.3,
    "rpg_byte_reset": 2100,
    "rpg_gd": 10.8,
    "rpg_min_dec_fac": 58,
}


def value_and_slope(scenario, **options):
    def cost_us(setting):
        return simulate(scenario, setting, mode="smooth", **options).cost_us

    return quick_jit(jax.value_and_grad(cost_us))


@pytest.mark.slow
def test_exact_gradients_match_float64_finite_differences():
    acting = set()
    with jax.enable_x64():
        scenario = small.incast([1.1e6, 1.7e6, 2.3e6, 2.9e6], "connectx")
        both = value_and_slope(scenario, gradient="exact")
        for first_alpha in (500, 900):  # the floor on a cut binds at the second, and hides alpha
            values = INSIDE | {"initial_alpha_value": first_alpha}
            cost_us, slope = both(setting := Setting.from_dict(values))
            exact, measured = {}, {}
            for name, value in values.items():
                up, down = (setting.replace(**{name: value * (1 + h)}) for h in (1e-7, -1e-7))
                measured[name] = float((both(up)[0] - both(down)[0]) / 2e-7 / cost_us)
                exact[name] = float(slope[name] * value / cost_us)
            assert exact == pytest.approx(measured, rel=1e-3, abs=1e-7)
            acting |= {name for name, each in measured.items() if abs(each) > 1e-6}
    assert acting == set(values)


@pytest.mark.slow
def test_gradients_are_finite_where_messages_wait_for_others(reference):
    scenario = load(reference / "ps-8x2" / "scenario.toml")
    both = value_and_slope(scenario)
    for preset in ("hpcc", "dcqcn-2015"):
        cost_us, slope = both(Setting.preset(preset, scenario))
        assert isinstance(slope, Setting) and np.isfinite(cost_us)
        assert np.isfinite([slope[name] for name in KNOBS]).all()
        assert slope.kmax_kb != 0 and slope.increase_timer_us != 0


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    # JAX keys its traces by this option, so no other test's trace is used here, nor these there.
    with jax.default_matmul_precision("float32"):
        yield


@pytest.mark.slow
def test_a_run_and_its_gradient_lower_for_cuda_and_tpu(as_on_a_gpu):
    scenario = small.incast(nic="connectx")
    for function in (jax.jit(lambda s: simulate(scenario, s).cost_us), value_and_slope(scenario)):
        program = jax.export.export(function, platforms=["cuda", "tpu"])(scenario.setting)
        text = program.mlir_module()
        assert program.platforms == ("cuda", "tpu") and "stablehlo.while" in text
        assert "callback" not in text  # no round trip to the host

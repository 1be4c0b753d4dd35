"""Words for runs that did not finish, or in which DCQCN had nothing to do."""

from collections.abc import Callable

import numpy as np

from difffabric.engine.types import Outcome
from difffabric.fabric.routing import capacity_schedule, is_joined
from difffabric.scenario import Scenario

_NAMED = 8

PLAIN: dict[int, str] = {
    Outcome.FINISHED: "finished",
    Outcome.OVERFLOWED: (
        "more messages were in flight at once than the run had room for. Outside `jit`, `vmap` and "
        "`grad`, `simulate` makes room by itself; inside, `run` a model built with `pool_scale=4`"
    ),
    Outcome.WATCHDOG: (
        "a PFC watchdog began to discard. Outside `jit`, `vmap` and `grad`, `simulate` goes on by "
        "itself; inside, `run` a model whose network is replaced with `drops=True`"
    ),
    Outcome.INVALID: (
        "the setting is invalid: a knob is outside its range, kmin_kb is above kmax_kb, "
        "or the rate law or the controller gave a value that is not a number"
    ),
}
UNNAMED: dict[int, str] = {  # for a result of `run`, which knows no names
    Outcome.DEADLOCKED: "PFC deadlock by {:,.0f} us",
    Outcome.OUT_OF_TIME: "gave up at the time limit, by {:,.0f} us",
    Outcome.STRANDED: "gave up by {:,.0f} us, as the links leave what remains no way to finish",
}


def deadlock(scenario: Scenario, at_us: float, unfinished: np.ndarray, stuck: np.ndarray) -> str:
    cause = _dead_links(scenario) or "Their routes form a cycle: change the paths, or mark sooner."
    return (
        f"PFC deadlock by {at_us:,.0f} us: ports {_ports(scenario, stuck)} are paused for good, "
        f"and {_messages(scenario, unfinished)} cannot finish. {cause}"
    )


def out_of_time(scenario: Scenario, at_us: float, unfinished: np.ndarray, stuck: np.ndarray) -> str:
    paused = f" Ports {_ports(scenario, stuck)} were paused." if stuck.any() else ""
    cause = _dead_links(scenario) or "Raise the time limit, or the setting's rate floor."
    return (
        f"gave up at the time limit of {at_us:,.0f} us: "
        f"{_messages(scenario, unfinished)} had not finished.{paused} {cause}"
    )


def stranded(scenario: Scenario, at_us: float, unfinished: np.ndarray, stuck: np.ndarray) -> str:
    cause = _dead_links(scenario) or "They would take over an hour at their links' speeds."
    messages = _messages(scenario, unfinished)
    return f"gave up by {at_us:,.0f} us, as {messages} cannot finish. {cause}"


NAMED = {
    Outcome.DEADLOCKED: deadlock,
    Outcome.OUT_OF_TIME: out_of_time,
    Outcome.STRANDED: stranded,
}


def never_marked(scenario: Scenario, peak_kb: np.ndarray, windowed: bool) -> str:
    peak = peak_kb[scenario.fabric.marks].max(initial=0)
    law = scenario.setting.law.upper()
    window = ", as the window holds senders back" if windowed else ""
    if (scenario.traffic.src == scenario.traffic.dst).all():
        return f"{law} never acted: no message crosses the network"
    if peak < 1:
        return f"{law} never acted: no queue formed at any port that marks{window}"
    return f"{law} never acted: the longest queue, {peak:,.0f} KB, stayed below kmin{window}"


def _dead_links(scenario: Scenario) -> str:
    """Links that end with no capacity are to blame if some message has no way round them."""
    fabric, traffic = scenario.fabric, scenario.traffic
    up = capacity_schedule(fabric)[1][-1] > 0
    if up.all() or is_joined(fabric, traffic.src, traffic.dst, up).all():
        return ""
    dead = np.repeat(~up, 2)
    is_linked = np.bincount(fabric.port_node, ~dead, fabric.nodes) > 0
    alone = ~is_linked & np.isin(np.arange(fabric.nodes), [traffic.src, traffic.dst])
    cut_off = f", which cuts off {_some(alone, fabric.node_names.__getitem__)}" * bool(alone.any())
    return f"The schedule leaves ports {_ports(scenario, dead)} no capacity{cut_off}."


def _messages(scenario: Scenario, chosen: np.ndarray) -> str:
    return f"message{'s' * int(chosen.sum() > 1)} {_some(chosen, scenario.traffic.name)}"


def _ports(scenario: Scenario, chosen: np.ndarray) -> str:
    return _some(chosen, scenario.fabric.port_labels.__getitem__)


def _some(chosen: np.ndarray, name: Callable[[int], str]) -> str:
    indices = np.flatnonzero(chosen).tolist()
    more = f" and {len(indices) - _NAMED:,} more" if len(indices) > _NAMED else ""
    return ", ".join(map(name, indices[:_NAMED])) + more

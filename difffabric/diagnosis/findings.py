"""`diagnose`: what delayed each job, and where each spell of pauses began."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np
import pandas as pd

from difffabric.diagnosis import pauses
from difffabric.diagnosis.causes import Cause, remedy
from difffabric.diagnosis.delays import Delay, Need, account
from difffabric.diagnosis.jobs import job_table, jobs_of
from difffabric.diagnosis.record import Record
from difffabric.engine.results import Result
from difffabric.shown import Shown

_MOMENTS, _LEAST_MOMENTS = 600, 20  # for all jobs together, and for each
_NOTABLE = 0.01  # of a job's time: a smaller delay is not reported
_NEEDED = 0.1  # likewise, for time that no setting wins
_SHOWN_SHARE = 0.1  # of a port's load: a job with less did not fill it
_FINDINGS = ["cause", "port", "other_ports", "traffic", "delay_us", "delayed", "knob_mends"]
_FINDINGS += ["needed_us", "advice"]
_SPELLS = ["start_us", "end_us", "port", "cause", "traffic", "ports_paused", "paused_us", "delayed"]


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Shown):
    """A delay is time lost on a job's critical path. With its cause removed, another path may
    become critical, so the job gains at most that much.
    """

    result: Result
    pauses: list[pauses.Spell]
    delays: list[Delay]
    needs: list[Need]

    @cached_property
    def jobs(self) -> pd.DataFrame:
        """Each job's time; and of its whole run, how much it lost, and how much a cause needs."""
        table = job_table(self.result)
        lost_us, needed_us = self._by_job(self.delays), self._by_job(self.needs)
        return table.assign(
            delay_us=[lost_us.get(name, 0.0) for name in table["job"]],
            needed_us=[needed_us.get(name, 0.0) for name in table["job"]],
        )

    @cached_property
    def findings(self) -> pd.DataFrame:
        """A row for each cause and the traffic behind it, by the time that it adds.

        `port` is where most of it happened. `delay_us` can be won, and `delayed` gives it by job.
        `needed_us` is what that traffic's own bytes or wires take there under any setting.
        """
        names = self.result._scenario().traffic.job_names
        groups: dict[tuple[Cause, int], tuple[list[Delay], list[Need]]] = defaultdict(
            lambda: ([], [])
        )
        for delay in self.delays:
            groups[delay.cause, int(delay.jobs.argmax())][0].append(delay)
        for need in self.needs:
            groups[need.cause, names.index(need.job)][1].append(need)
        rows = [self._finding(cause, *own) for (cause, _), own in groups.items()]
        ranked = sorted((row for row in rows if row), key=lambda row: -row["added_us"])
        return pd.DataFrame(ranked, columns=_FINDINGS)

    def _finding(self, cause: Cause, delays: list[Delay], needs: list[Need]) -> dict[str, Any]:
        delayed = self._notable(delays)
        if not self._notable([each._replace(us=each.extra_us) for each in needs], _NEEDED):
            needs = []
        parts: list[Delay | Need] = [*(each for each in delays if each.job in delayed), *needs]
        if not parts:
            return {}
        by_port: dict[int, float] = defaultdict(float)
        for part in parts:
            by_port[part.port] += part.us
        paused = any(spell.root in by_port for spell in self.pauses)
        shared = any(each.jobs.max() < 1 - _SHOWN_SHARE for each in delays if each.job in delayed)
        message = max(parts, key=lambda each: each.us).message
        loads = sum(each.us * each.jobs for each in delays)
        return {
            "cause": str(cause),
            "port": self._label(Counter(by_port).most_common(1)[0][0]),
            "other_ports": len(by_port) - 1,
            "traffic": self._traffic(loads) if delayed else needs[0].job,
            "delay_us": float(sum(delayed.values())),
            "delayed": delayed,
            "needed_us": float(sum(each.us for each in needs)),
            "added_us": sum(delayed.values()) + sum(each.extra_us for each in needs),
            **remedy(cause, self.result._scenario(), message, paused, shared)._asdict(),
        }

    @cached_property
    def spells(self) -> pd.DataFrame:
        """A row for each spell of pauses, the longest first. `port` is where it began."""
        by_root: dict[int | None, list[Delay]] = defaultdict(list)
        for delay in self.delays:
            by_root[delay.root].append(delay)
        rows = [
            (
                *(spell.start_us, spell.end_us, self._label(spell.root), str(spell.cause)),
                *(
                    self._traffic(spell.jobs),
                    len({port for port, _ in spell.tree}),
                    spell.paused_us,
                ),
                self._by_job(
                    d for d in by_root[spell.root] if spell.start_us <= d.at_us <= spell.end_us
                ),
            )
            for spell in self.pauses
        ]
        return pd.DataFrame(rows, columns=_SPELLS).astype({"paused_us": float})

    def sentences(self, most: int = 3) -> list[str]:
        """The pauses by the port where they began, and then the largest findings."""
        said, spells = [], self.spells
        roots = spells.groupby("port", sort=False)["paused_us"].sum().nlargest(most)
        for port, paused_us in roots[roots > _SHOWN_SHARE * spells["paused_us"].sum()].items():
            own = spells[spells["port"] == port]
            longest, delayed = own.iloc[0], sum(map(Counter, own["delayed"]), Counter[str]())
            said.append(
                f"{paused_us / spells['paused_us'].sum():.0%} of the time paused began at {port}: "
                f"{longest['cause']}, filled by the messages of {longest['traffic']}. "
                f"In {len(own):,} spell{'s' * (len(own) > 1)} from {own['start_us'].min():,.0f} to "
                f"{own['end_us'].max():,.0f} us it paused "
                + (
                    f"up to {ports:,} ports"
                    if (ports := own["ports_paused"].max()) > 1
                    else "1 port"
                )
                + (f", and delayed {delays_text(delayed)}." if delayed else ".")
            )
        if len(spells) and not said:
            said.append(f"Pauses began at {spells['port'].nunique():,} ports, and none stands out.")
        incasts = [
            each for each in self.needs if each.cause == Cause.INCAST and self.result.finished
        ]
        for job, needed_us in [*self._notable(incasts, share=1 / 3).items()][:1]:
            span_us = self._spans_us[job]
            said.append(
                f"Of {job}'s {span_us:,.0f} us, its bytes need {needed_us:,.0f} on the receiver's "
                f"link, so at most {max(span_us - needed_us, 0):,.0f} us can be won."
            )
        for row in self.findings.head(most).to_dict("records"):
            others = f" and {row['other_ports']:,} more" * (row["other_ports"] > 0)
            effects = [f"delayed {delays_text(row['delayed'])}"] * bool(row["delayed"])
            if row["needed_us"]:
                what = "round trips" if row["cause"] == Cause.DISTANCE else "its bytes in any order"
                effects.append(f"needs {row['needed_us']:,.0f} us for {what}")
            said.append(
                f"{row['cause'][0].upper()}{row['cause'][1:]} at {row['port']}{others}, on the "
                f"messages of {row['traffic']}, {', and '.join(effects)}."
                + f" {row['advice']}"
                * (not any(row["advice"] in each for each in said))
            )
        return said or [
            f"No port was paused, and no job lost {_NOTABLE:.0%} of its time to congestion."
        ]

    def to_dict(self) -> dict[str, Any]:
        tables = {"findings": self.findings, "spells": self.spells}
        return {"sentences": self.sentences()} | {
            k: v.to_dict("records") for k, v in tables.items()
        }

    def _label(self, port: int) -> str:
        return self.result._scenario().fabric.port_labels[port]

    def _traffic(self, shares: Any) -> str:
        names, shares = self.result._scenario().traffic.job_names, shares / max(shares.sum(), 1e-9)
        order = [i for i in np.argsort(-shares)[:3] if shares[i] >= min(_SHOWN_SHARE, shares.max())]
        if len(order) == 1:
            return names[order[0]]
        return " and ".join(f"{names[i]} ({shares[i]:.0%})" for i in order)

    def _by_job(self, some: Iterable[Delay | Need]) -> dict[str, float]:
        lost_us: dict[str, float] = defaultdict(float)
        for delay in some:
            lost_us[delay.job] += float(delay.us)
        return dict(sorted(lost_us.items(), key=lambda item: -item[1]))

    def _notable(self, some: Sequence[Delay | Need], share: float = _NOTABLE) -> dict[str, float]:
        by_job = self._by_job(some)
        return {job: us for job, us in by_job.items() if us >= share * self._spans_us[job]}

    @cached_property
    def _spans_us(self) -> "pd.Series[float]":
        jobs = self.jobs.set_index("job")
        return jobs["finish_us"].clip(upper=float(self.result.elapsed_us)) - jobs["start_us"]

    def __repr__(self) -> str:
        return "\n".join(self.sentences())


def delays_text(us_by_job: dict[str, Any], most: int = 4) -> str:
    largest = sorted(us_by_job.items(), key=lambda item: -item[1])
    more = f" and {len(largest) - most:,} more jobs" * (len(largest) > most)
    return ", ".join(f"{job} by {us:,.0f} us" for job, us in largest[:most]) + more


def diagnose(result: Result) -> Diagnosis:
    """Of a run that `simulate` made with `record=True`."""
    record = Record(result)
    jobs = jobs_of(record.traffic)
    moments = max(_MOMENTS // len(jobs), _LEAST_MOMENTS)
    delays, needs = zip(*(account(record, job, moments) for job in jobs), strict=True)
    return Diagnosis(result, pauses.spells(record), [*chain(*delays)], [*chain(*needs)])

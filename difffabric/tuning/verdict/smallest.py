"""The smallest change: the fewest knobs that give most of the gain."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from difffabric.control.knobs import THRESHOLDS
from difffabric.control.setting import Setting
from difffabric.tuning.evaluation.racing import race
from difffabric.tuning.evaluation.scores import Scores
from difffabric.tuning.optimizers.choice import MARGIN
from difffabric.tuning.optimizers.search import Search, distinct
from difffabric.tuning.space import put_back

COLUMNS = ["change", "knobs", "gain", "share", "within_limits", "changed"]
FEWEST = "fewest knobs"
_NOISE = 0.003  # a gain this near the wanted one counts as reaching it


class Smallest(NamedTuple):
    settings: list[Setting]  # those that give enough of the gain, fewest knobs first
    reserves: list[Setting]  # those that gain, and keep the limits with room to spare; best first
    table: pd.DataFrame


def smallest_change(search: Search, full: Setting, share: float) -> Smallest:
    """Scores the changes that `_dropping` leaves, and the NIC's and the switches' part alone."""
    search.announce("smallest change")
    evaluator, space = search.evaluator, search.space
    today, names = space.adopt(space.base), space.changed(full)
    nested = distinct(_dropping(search, full, today)[::-1])
    switch = [name for name in names if name in THRESHOLDS]
    nic = [name for name in names if name not in THRESHOLDS]
    parts = {"NICs alone": switch, "switches alone": nic} if switch and nic else {}
    draws = evaluator.survey(max(search.effort.unseen_draws // 2, 2))
    settings = [*nested, *(put_back(full, back, today) for back in parts.values())]
    table = _scored(search, settings, race(evaluator, settings, draws, share))
    table["change"] = [FEWEST] * len(nested) + list(parts)

    def score_too(more: list[Setting]) -> pd.DataFrame:
        nonlocal table
        settings.extend(more)
        scores = race(evaluator, more, draws, share, _best_gain(table))
        rows = _scored(search, more, scores).assign(change=FEWEST)
        table = pd.concat([table, rows], ignore_index=True)
        return table[-len(more) :]

    # The ranking saw few conditions, so each knob of the leader is tried once more, under all.
    for leader in [settings[index] for index in _enough(table, share).index[:1]]:
        if len(own := space.changed(leader)) > 1:
            singly = score_too([put_back(leader, [name], today) for name in own]).assign(knob=own)
            idle = singly[singly.index.isin(_enough(table, share).index)].sort_values("loss")
            if len(idle) > 1:
                counts = range(2, len(idle) + 1)
                score_too([put_back(leader, [*idle["knob"][:count]], today) for count in counts])
    most = _best_gain(table)
    table["share"] = table["gain"] / most if most > 0 else np.nan
    chosen = _enough(table, share).index
    reserves = table[table["safe"] & (table["gain"] > _NOISE)].sort_values("loss").index
    shown = table.sort_values(["knobs", "loss"]).drop_duplicates(["change", "knobs"])
    shown = shown.sort_values("change", key=lambda names: names != FEWEST, kind="stable")
    return Smallest(
        [settings[index] for index in chosen],
        [settings[index] for index in reserves],
        shown[COLUMNS].reset_index(drop=True),
    )


def _scored(search: Search, settings: Sequence[Setting], scores: Sequence[Scores]) -> pd.DataFrame:
    return pd.DataFrame(
        {
            "knobs": len(changed),
            "gain": -np.expm1(own.change[0]) + 0.0,
            "loss": search.losses(own)[0],
            "within_limits": own.fault()[0] == 0,
            "safe": own.fault(MARGIN)[0] == 0,
            "changed": ", ".join(changed),
        }
        for changed, own in zip(map(search.space.changed, settings), scores, strict=True)
    )


def _best_gain(table: pd.DataFrame) -> float:
    within = table[table["within_limits"]]
    return float((within if len(within) else table)["gain"].max())


def _enough(table: pd.DataFrame, share: float) -> pd.DataFrame:
    """Fewest knobs first."""
    reaches = table["gain"] >= share * _best_gain(table) - _NOISE
    return table[table["within_limits"] & reaches].sort_values(["knobs", "loss"])


def _dropping(search: Search, setting: Setting, today: Setting) -> list[Setting]:
    """Backward elimination: the setting, and then with ever more of its knobs put back.

    Knobs act together, so the rest are ranked again after each third of them has gone.
    """
    evaluator, names, chain = search.evaluator, search.space.changed(setting), [setting]
    while len(names) > 1:
        singly = [put_back(chain[-1], [name], today) for name in names]
        loss = search.losses(evaluator.score(singly, evaluator.draws(max(search.effort.seeds, 2))))
        idle = [names[index] for index in np.argsort(loss, kind="stable")[: -(-len(names) // 3)]]
        for name in idle:
            chain.append(put_back(chain[-1], [name], today))
            names.remove(name)
    return chain

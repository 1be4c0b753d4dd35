"""How the learned policy's gain on `rlp-paper` depends on the learning rate that all share.

python experiments/sync_rates.py [--out DIR]

The policies are those trained at the example's rate, with no retraining.
The picture is written to DIR/sync-rates.png.
"""

from dataclasses import replace

import numpy as np
import pandas as pd
from sync_results import CLASSIC, Results, gain, mean_time, show

from difffabric import load_job
from difffabric.files import write_bytes
from difffabric.report.canvas import FAINT, canvas, label, png

RATES = [0.05, 0.1, 0.16, 0.2, 0.28]

results, job = Results(__doc__, []), load_job("rlp-paper")
ours = results.policies("learned", job)
everything = results.compare("paper", job, {})
tuned = everything.best(name for name in everything.baselines if name.endswith("-tuned"))
tuned_runs = everything.runs[everything.runs.policy == tuned]
rivals = {"the best of BSP, ASP and SSP": CLASSIC, "the best baseline at its own rate": [tuned]}

rows, gains = {}, []
for rate in RATES:
    at_rate, name = job.at_rate(rate), f"rate-{rate}"
    comparison = results.compare(name, at_rate, ours, CLASSIC, tuned=False)
    comparison = replace(
        comparison,
        entrants=comparison.entrants | {tuned: everything.entrants[tuned]},
        runs=pd.concat([comparison.runs, tuned_runs]),
    )
    gains.append([comparison.speedup(ours, comparison.best(each)) for each in rivals.values()])
    rows[rate] = {
        "learned, ms": mean_time(comparison, ours),
        "best of BSP, ASP, SSP, ms": mean_time(comparison, [comparison.best(CLASSIC)]),
        **{rival: gain(comparison, ours, among) for rival, among in rivals.items()},
    }
show("By the shared learning rate", rows)

figure, (axes,) = canvas(panel_inches=(6, 3.4))
for rival, (ratio, low, high) in zip(rivals, np.transpose(gains, (1, 2, 0)), strict=True):
    axes.plot(RATES, ratio, marker="o", label=f"over {rival}")
    axes.fill_between(RATES, low, high, alpha=0.2)
axes.axhline(1, color=FAINT)
axes.loglog()
axes.minorticks_off()
axes.set_xticks(RATES, map(str, RATES))
ticks = [each for each in (0.1, 0.2, 0.5, 1, 1.5, 2, 5) if np.min(gains) < each < np.max(gains)]
axes.set_yticks(ticks, map(str, ticks))
label(axes, "The learned policy's gain, with 95% intervals", "shared rate", "times as fast")
write_bytes(results.folder / "sync-rates.png", png(figure), force=True)

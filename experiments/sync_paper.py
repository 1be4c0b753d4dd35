"""The RLP paper's figures beside those of its learner here, and of ours.

python experiments/sync_paper.py [headline] [stragglers] [models] [--out DIR]
"""

from dataclasses import replace

import pandas as pd
from sync_results import CLASSIC, CLUSTERS, Results, gain, mean_time, show

from difffabric import load_job, sync

RIVALS = {"BSP": ["bsp"], "ASP": ["asp"], "the best SSP": CLASSIC[2:], "the best of these": CLASSIC}
PAPER = {"BSP": 1.56, "ASP": 1.86, "the best SSP": 1.44, "the best of these": 1.44}
PAPER_BY_STRAGGLERS = {0: 1.02, 1: 1.22, 3: 1.51}  # it says "several"
PAPER_RATE = 0.01 * 16  # on the mean loss of a batch, if its 0.01 is on the sum

results = Results(__doc__, ["headline", "stragglers", "models"])
job = load_job("rlp-paper")
ours = results.policies("learned", job)

if "headline" in results.parts:
    comparison = results.compare("paper", job, ours)
    print(comparison)
    print("At the shared rate:", gain(comparison, ours, CLASSIC))
    print("At their best rates:", gain(comparison, ours))

if "stragglers" in results.parts:
    theirs = results.policies("rlp", job, learner="rlp")
    unpolished = results.policies("unpolished", job, polish=False)
    learners = {"its learner here": theirs, "ours, unpolished": unpolished, "ours": ours}
    everyone, rows = theirs | unpolished | ours, {}

    def row(comparison, among, paper=None):
        return {"paper": paper} | {k: gain(comparison, v, among) for k, v in learners.items()}

    comparison = results.compare("paper", job, everyone)
    print(comparison.table[comparison.table.policy.isin(everyone)].to_string(index=False))
    rows |= {name: row(comparison, among, PAPER[name]) for name, among in RIVALS.items()}
    rows["all, at their best rates"] = row(comparison, None)
    for count, paper in PAPER_BY_STRAGGLERS.items():
        cluster = job.cluster.replace(stragglers=count, straggler_chance=0.0)
        comparison = results.compare(f"stragglers-{count}", job.replace(cluster=cluster), everyone)
        rows[f"{count} stragglers"] = row(comparison, CLASSIC, paper)
        rows[f"{count} stragglers, at their best rates"] = row(comparison, None)
    show("Times as fast as", rows)

if "models" in results.parts:
    # The paper's own sizes, with no retraining. Each depth takes a quarter of the clusters.
    rows, runs = {}, []
    for depth in range(4):
        task = sync.Task.mlp("mnist", [256] * depth, learning_rate=PAPER_RATE)
        full_size = job.replace(task=task, time_cap_ms=1000.0)
        comparison = results.compare(
            f"paper-model-{depth}", full_size, ours, CLASSIC, False, CLUSTERS // 4
        )
        runs.append(comparison.runs)
        rows[f"{depth} layers of 256"] = comparison
    rows["all"] = replace(comparison, runs=pd.concat(runs))
    show(
        "Images of 28 x 28, at the paper's rate; ms",
        {
            name: {
                "learned": mean_time(each, ours),
                "best fixed": mean_time(each, [each.best()]),
                "gain": gain(each, ours),
            }
            for name, each in rows.items()
        },
    )

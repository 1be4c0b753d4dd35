"""The RLP paper's three actions, with every weight 1, against BSP, ASP and SSP on `rlp-order`.

python experiments/sync_paper.py [its_actions] [its_learner] [--out DIR]
"""

from dataclasses import replace

import jax
from sync_results import CLASSIC, against, gain, main, mean_ms

from difffabric import load_job
from difffabric.sync.baselines import catalog
from difffabric.sync.env.episode import Candidate

JOB = load_job("rlp-order")
RATE = JOB.task.learning_rate
ITS_ROUNDS = 90  # runs; the paper has 1,500


def _figures(policies, **others):
    classic = {name: each.at(RATE, each.usual) for name, each in catalog(JOB, CLASSIC).items()}
    compared = against(JOB, policies, classic | others, tuned=False)
    rivals = ["asp", "bsp", compared.best(CLASSIC[2:]), *others]
    return {"policies, ms": mean_ms(compared, policies)} | {
        name: f"{mean_ms(compared, [name])} ms; {gain(compared, name)}" for name in rivals
    }


def its_actions(results):
    """The default learner. It is also set against itself untrained."""
    policies = results.policies("paper-actions", JOB, actions="paper")
    first = policies["seed-0"]
    untrained = replace(first, params=jax.tree.map(lambda each: 0 * each, first.params))
    results.row("paper/actions", lambda: _figures(policies, untrained=Candidate(untrained, RATE)))


def its_learner(results):
    policies = results.policies("paper-learner", JOB, learner="rlp", rounds=ITS_ROUNDS)
    results.row("paper/learner", lambda: _figures(policies))


if __name__ == "__main__":
    main(__doc__, its_actions, its_learner)

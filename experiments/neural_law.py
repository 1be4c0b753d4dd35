"""A neural rate law trained through the fabric, beside tuned DCQCN and evolution strategies.

    python experiments/neural_law.py [--steps N] [--seed N]

All three learn on the same 16 scenarios, and are judged on 24 others, in sampled mode with random
marks. Evolution strategies get the CPU time that the gradient took, compilation apart, for
each of three step sizes, and the best on the training scenarios counts.
No packet-level run backs the neural law.
"""

import argparse

import numpy as np
from jax.flatten_util import ravel_pytree
from trainees import evolved, log_cost, reseeded, runs_of, timed

import difffabric
from difffabric import NeuralLaw
from difffabric.tuning import train_law

MESSAGES, SIGMAS = 16, (0.01, 0.03, 0.1)


def scenario(seed):
    """Incasts of 2 to 16 senders on a leaf-spine, with uneven sizes and starts."""
    random = np.random.default_rng(seed)
    dst = random.choice(random.choice(16, random.integers(1, 7), replace=False), MESSAGES)
    traffic = difffabric.Traffic.of(
        (dst + random.integers(1, 16, MESSAGES)) % 16,
        dst,
        random.uniform(0.5e6, 2.5e6, MESSAGES).round(),
        start_us=random.uniform(0, 200, MESSAGES) * random.integers(2),
        queue_pair=np.arange(MESSAGES),
    )
    fabric = difffabric.fabric.leaf_spine(4, 4, spines=2)
    return difffabric.Scenario(fabric, traffic, name=f"random-{seed}")


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=200)
parser.add_argument("--seed", type=int, default=0)
arguments = parser.parse_args()
training, unseen = [*map(scenario, range(16))], [*map(scenario, range(100, 124))]
untrained, runs = NeuralLaw(seed=arguments.seed), runs_of(training)

trained, seconds = timed(train_law, untrained, training, steps=arguments.steps, seed=arguments.seed)
random = np.random.default_rng(arguments.seed)
rivals = [evolved(untrained, runs, sigma, seconds, random) for sigma in SIGMAS]
laws = {"untrained": untrained, f"by gradient, in {seconds:.0f} s": trained}
laws["by evolution strategies"] = min(rivals, key=lambda law: log_cost(law, runs))
tests = reseeded(runs_of(unseen), 3)
found = {name: np.exp(log_cost(law, tests)) for name, law in laws.items()}

no_limits = {"completion_us": None, "paused_us": None}
dcqcn = difffabric.tune(
    training, limits=no_limits, conditions=[], method="cma", share=1, seed=arguments.seed
).best
tuned_us = np.exp(log_cost(dcqcn, tests))
print(f"{ravel_pytree(trained)[0].size:,} parameters; tuned DCQCN costs {tuned_us:,.0f} us")
for name, cost_us in found.items():
    print(f"{name:24} {cost_us:8,.0f} us  {cost_us / tuned_us:.2f}")

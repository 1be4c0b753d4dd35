"""Does one gradient of the smooth model point the way that the sampled cost rises?

    python experiments/gradient_direction.py [--exact] [--out DIR] [CASE...]

At ten random points among ten knobs, each on a log scale, the sampled log cost's slope is fitted
to 96 opposite pairs of steps of 0.08 of the ranges. The figure is the mean cosine of `jax.grad`
with that slope. The fit is noisy, so about 0.9 is the most that any gradient can score.
With --out, the fitted slopes are kept in DIR, and those that are there are not fitted again.
"""

import argparse
import tempfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd

import difffabric
from difffabric.formats.reference import case_folders

ROOT = Path(__file__).parent.parent
POINTS, PAIRS, WIDTH = 10, 96, 0.08
FIXED = {
    "g": (1 / 1024, 1 / 8),
    "alpha_interval_us": (1, 100),
    "decrease_interval_us": (4, 100),
    "increase_timer_us": (20, 900),
}
PER_100G = {
    "ai_mbps": (5, 2000),
    "hai_mbps": (20, 10_000),
    "min_rate_mbps": (100, 3000),
    "kmin_kb": (5, 1600),
    "span_kb": (50, 4000),
}
RANGES = FIXED | PER_100G | {"pmax": (0.01, 1)}


def log_cost(point, scenario, **options):
    per_100g = scenario.fabric.host_gbps / 100
    knobs = {
        name: low * (high / low) ** x * (per_100g if name in PER_100G else 1)
        for (name, (low, high)), x in zip(RANGES.items(), point, strict=True)
    }
    knobs["kmax_kb"] = knobs["kmin_kb"] + knobs.pop("span_kb")
    setting = scenario.setting.replace(**knobs)
    return jnp.log(difffabric.simulate(scenario, setting, **options).cost_us)


def sampled_slopes(scenario):
    """The points, and the slope at each."""
    sampled = jax.jit(lambda point, seed: log_cost(point.clip(0, 1), scenario, seed=seed))
    random, points, slopes = np.random.default_rng(5), [], []
    for _ in range(POINTS):
        point = random.uniform(0.2, 0.8, len(RANGES))
        steps = WIDTH * random.standard_normal((PAIRS, len(RANGES)))
        rises = [
            sampled(point + s, seed) - sampled(point - s, seed) for seed, s in enumerate(steps)
        ]
        points.append(point)
        slopes.append(np.linalg.lstsq(2 * steps, np.array(rises))[0])
    return np.array([points, slopes])


def compared(folder, kind, out):
    scenario = difffabric.load(folder)
    if not (kept := out / f"{folder.name}.npy").exists():
        np.save(kept, sampled_slopes(scenario))
    points, slopes = np.load(kept)
    gradient = jax.jit(jax.grad(lambda x: log_cost(x, scenario, mode="smooth", gradient=kind)))
    ours = np.array([gradient(point) for point in points], float)
    lengths = np.linalg.norm(ours, axis=1), np.linalg.norm(slopes, axis=1)
    cosines = (ours * slopes).sum(axis=1) / np.maximum(np.multiply(*lengths), 1e-30)
    row = {"cosine": cosines.mean(), "length": np.median(np.divide(*lengths))}
    print(folder.name, {name: round(float(value), 2) for name, value in row.items()}, flush=True)
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "cases", nargs="*", default=[ROOT / "reference", ROOT / "reference/connectx"]
    )
    parser.add_argument("--exact", action="store_const", const="exact", default="stable")
    parser.add_argument("--out", type=Path)
    arguments = parser.parse_args()
    folders = [each for name in arguments.cases for each in case_folders(name)]
    with tempfile.TemporaryDirectory() as scratch:
        out = arguments.out or Path(scratch)
        out.mkdir(exist_ok=True)
        table = pd.DataFrame(compared(each, arguments.exact, out) for each in folders)
    print(f"cosine: mean {table['cosine'].mean():.2f}, least {table['cosine'].min():.2f}")

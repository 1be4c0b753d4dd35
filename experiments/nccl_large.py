"""One iteration of `dense-1024-nccl`, loading and compilation included, for each `bundle`.

python experiments/nccl_large.py [BUNDLE...]
"""

import sys
import time

import difffabric
from difffabric.traffic import Nccl, iterations

if __name__ == "__main__":
    for bundle in map(int, sys.argv[1:] or (1, 4)):
        began = time.perf_counter()
        scenario = difffabric.load("dense-1024-nccl", nccl=Nccl(bundle=bundle))
        result = difffabric.simulate(scenario)
        (iteration,) = iterations(scenario.traffic, result.finish_us)
        print(f"bundle {bundle}: {time.perf_counter() - began:.0f} s, {int(result.steps):,} steps")
        print(result, iteration, sep="\n", flush=True)

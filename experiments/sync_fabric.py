"""Learned policies on a DCQCN fabric, against the best pairs of a release rule and a weight rule.

python experiments/sync_fabric.py [star] [shared] [codesign] [--out DIR]
"""

from sync_results import comparison, gain, gain_over_ablation, main, mean_time, show_runs

from difffabric import load_job

ROUNDS = 150  # a push costs several times as much to simulate here
RIVALS = ["asp", "k-idle", "k-busy", "k-async"]


def _judge(results, job):
    policies = results.policies(job.name, job, rounds=ROUNDS)
    learned = results.learned(job, "learned", policies, ["nobody_held"])
    compared = comparison(job, [learned], [results.searched(job, names=RIVALS, clusters=8)])
    show_runs(compared)
    others = [name for name in compared.baselines if "k-busy" not in name]
    print("Over the best baseline of all:", gain(compared, policies))
    print("Over the best but k-busy:", gain(compared, policies, others))
    print("Over itself:", gain_over_ablation(compared, policies, "nobody_held"))


def star(results):
    _judge(results, load_job("ps-on-fabric"))


def shared(results):
    _judge(results, load_job("ps-shared-fabric"))


def codesign(results):
    """A co-designed policy, and one trained afresh under the setting that co-design found."""
    job, options = load_job("ps-on-fabric"), {"seeds": (0,), "rounds": ROUNDS}
    together = results.policies("codesigned", job, codesign=True, **options)
    setting = results.setting("codesigned-0", job)
    tuned = job.replace(network=job.network.replace(setting=setting), name="ps-on-tuned-fabric")
    afresh = results.policies("afresh", tuned, **options)
    runs = [results.learned(tuned, *each) for each in (("together", together), ("afresh", afresh))]
    compared = comparison(tuned, runs[:1], runs[1:])
    print("The tuned setting:", setting.to_dict())
    print("Co-designed:", mean_time(compared, together), "ms;", gain(compared, together))


if __name__ == "__main__":
    main(__doc__, star, shared, codesign)

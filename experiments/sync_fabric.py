"""`ps-on-fabric`: learned against fixed policies, under default and co-designed DCQCN.

python experiments/sync_fabric.py [headline] [dcqcn] [--out DIR]
"""

from sync_results import Results, gain, mean_time, show

from difffabric import load_job

results = Results(__doc__, ["headline", "dcqcn"])
job = load_job("ps-on-fabric")
ours = results.policies("on-fabric", job)

if "headline" in results.parts:
    comparison = results.compare("fabric", job, ours)
    print(comparison)
    print("At their best rates:", gain(comparison, ours))

if "dcqcn" in results.parts:
    learned = {
        "learned without a network": results.policies("learned", load_job("rlp-paper")),
        "learned under default DCQCN": ours,
        "co-designed": (codesigned := results.policies("codesigned", job, codesign=True)),
    }
    everyone = {name: policy for each in learned.values() for name, policy in each.items()}
    jobs = {
        name: job.replace(network=job.network.replace(setting=results.setting(name, job)))
        for name in codesigned
    }
    first, times, gains = next(iter(jobs.values())), {}, {}
    print(f"The first seed's setting is the tuned one: {first.network.setting.to_dict()}")
    for column, name, under in [("default", "fabric", job), ("tuned", "fabric-tuned", first)]:
        comparison = results.compare(name, under, everyone)
        fixed = {"ASP at its best rate": ["asp-tuned"], "the best baseline": [comparison.best()]}
        for row, names in (fixed | learned).items():
            times.setdefault(row, {})[column] = mean_time(comparison, names)
            gains.setdefault(row, {})[column] = gain(comparison, names)
    show("Time to the target in ms, by DCQCN setting", times)
    show("Times as fast as the best baseline under that setting", gains)
    for name, under in jobs.items():
        pair = results.compare(f"under-{name}", under, {name: codesigned[name]}, ["asp"])
        print(
            f"{name} under its own setting: {mean_time(pair, [name])} ms; "
            f"ASP at its best rate: {mean_time(pair, ['asp-tuned'])} ms"
        )

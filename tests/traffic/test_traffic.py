import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from difffabric import Scenario, Traffic, traffic
from difffabric.engine.build import route
from difffabric.errors import InputError
from difffabric.fabric import gpu_cluster, leaf_spine, star
from difffabric.traffic import Workload
from difffabric.traffic.collectives import COLLECTIVES, expert_shares

RANKS = st.integers(2, 12)


def sent(messages):
    return np.bincount(messages.src, messages.bytes)


def received(messages):
    return np.bincount(messages.dst, messages.bytes)


def starts(messages, each_us=1.0):
    return messages.earliest_start_us(np.where(messages.src != messages.dst, each_us, 0))


def heard_from(messages, ranks):
    """Whose data each rank can hold, if a message carries only what it waited for."""
    carries, heard = {}, [{rank} for rank in range(ranks)]
    for i in np.concatenate(messages.generations):
        here = [
            j for j in messages.after(i) if messages.src[i] in (messages.dst[j], messages.src[j])
        ]
        carries[i] = {messages.src[i]}.union(*(carries[j] for j in here))
        heard[messages.dst[i]] |= carries[i]
    return heard


@given(RANKS, st.sampled_from(list(COLLECTIVES)))
def test_a_rank_sends_and_receives_what_bus_bandwidth_counts(ranks, kind):
    messages = COLLECTIVES[kind](ranks, 1e6)
    expected = 1e6 * (ranks - 1) / ranks * (2 if kind == "all-reduce" else 1)
    assert sent(messages) == pytest.approx([expected] * ranks)
    assert received(messages) == pytest.approx([expected] * ranks)
    assert messages.collectives[0].bus_bytes == pytest.approx(expected)


@given(RANKS, st.none() | st.integers(1, 30))
def test_a_ring_takes_one_turn_for_each_round_and_keeps_its_bytes(ranks, rounds):
    ring, steps = traffic.all_reduce(ranks, 1e6, rounds=rounds), 2 * (ranks - 1)
    assert starts(ring).max() + 1 == min(steps, rounds or steps)
    assert ring.bytes.sum() == pytest.approx(steps * 1e6)


@given(RANKS, st.sampled_from(["ring", "tree"]))
def test_after_an_all_reduce_every_rank_has_heard_from_every_other(ranks, algorithm):
    messages = traffic.all_reduce(ranks, 3e6, algorithm=algorithm)
    assert heard_from(messages, ranks) == [set(range(ranks))] * ranks
    assert messages.bytes.sum() == pytest.approx(2 * (ranks - 1) * 3e6)


@given(st.integers(2, 40))
def test_no_rank_of_a_double_tree_sends_much_over_twice_its_buffer(ranks):
    assert sent(traffic.all_reduce(ranks, 1e6, algorithm="tree")).max() <= 2e6 + 1


def test_in_servers_a_ring_runs_on_every_rail():
    ring = traffic.all_reduce(12, 12e6, fabric=gpu_cluster(3, gpus_per_server=4))
    crossing = ring.src != ring.dst
    assert (ring.dst[crossing] == (ring.src[crossing] + 4) % 12).all()
    assert sent(ring) == pytest.approx([22e6 / 4] * 12)


def test_a_collective_inside_a_server_takes_its_nvlink_time():
    ring = traffic.all_reduce(4, 100e6, fabric=gpu_cluster(2, gpus_per_server=4, nvlink_gbps=800))
    assert ring.bytes.sum() == 0
    assert starts(ring).max() == pytest.approx(150e6 / 100e3)


def test_pxn_keeps_an_all_to_all_on_its_rails_and_delivers_the_same_bytes():
    fabric = gpu_cluster(3, gpus_per_server=4)
    direct, relayed = (traffic.all_to_all(12, 12e6, pxn=p, fabric=fabric) for p in (False, True))
    assert (relayed.src % 4 == relayed.dst % 4).all()
    assert received(relayed) == pytest.approx(received(direct)) == [8e6] * 12
    assert ((direct.bytes > 0).sum(), (relayed.bytes > 0).sum()) == (12 * 8, 12 * 2)
    assert traffic.pxn(Traffic.of([0, 0], [7, 3], 1), fabric).src.tolist() == [3, 0]


def test_skewed_experts_follow_their_power_law():
    assert sorted(expert_shares(4, skew=1)) == pytest.approx(np.array([3, 4, 6, 12]) / 25)
    assert expert_shares(4, skew=0, experts=12) == pytest.approx([0.25] * 4)


def test_an_incast_skips_its_receiver():
    incast = traffic.incast(3, receiver=1, bytes=5, stagger_us=10)
    assert (incast.src.tolist(), incast.start_us.tolist()) == ([0, 2, 3], [0, 10, 20])


@given(RANKS, st.integers(0, 99))
def test_in_a_permutation_each_host_hears_from_one_other(hosts, seed):
    messages = traffic.permutation(hosts, 1, seed=seed)
    assert sorted(messages.dst) == list(range(hosts))
    assert (messages.src != messages.dst).all()


def test_a_parameter_server_answers_when_it_has_every_push():
    messages = traffic.parameter_server([2, 3, 4], [0, 1], 10, iterations=2, compute_us=100)
    assert starts(messages).reshape(4, 6).tolist() == [[t] * 6 for t in (100, 101, 202, 203)]
    assert sent(messages).tolist() == [30, 30, 20, 20, 20]


@pytest.mark.parametrize(("direction", "sources"), [("push", {1, 2}), ("pull", {0})])
def test_a_parameter_server_can_go_one_way(direction, sources):
    options = {"direction": direction, "iterations": 2, "compute_us": 5}
    messages = traffic.parameter_server([1, 2], [0], 10, **options)
    assert (set(messages.src), starts(messages).tolist()) == (sources, [5, 5, 11, 11])


def test_poisson_arrivals_offer_their_load():
    sizes = traffic.Sizes.of([1000, 3000, 50_000], [0, 80, 100])
    assert sizes.mean_bytes == pytest.approx(0.8 * 2000 + 0.2 * 26_500)
    arrivals = traffic.poisson(8, sizes, load=0.3, duration_us=10_000, gbps=100)
    assert arrivals.bytes.sum() == pytest.approx(0.3 * 8 * 12.5e9 * 0.01, rel=0.03)
    assert (arrivals.src != arrivals.dst).all()


def test_a_sequence_starts_each_part_on_its_own_clock():
    staggered = traffic.incast(2, 0, 1, stagger_us=10)
    assert starts(traffic.repeat(staggered, 2, gap_us=100)).tolist() == [0, 10, 111, 121]
    assert starts(traffic.delayed(staggered, 7)).tolist() == [7, 17]


@given(RANKS, st.integers(1, 4))
def test_stripes_share_the_bytes_and_keep_the_order(ranks, queue_pairs):
    ring = traffic.all_gather(ranks, 1e6)
    stripes = traffic.striped(ring, queue_pairs)
    assert sent(stripes) == pytest.approx(sent(ring))
    assert starts(stripes).tolist() == np.repeat(starts(ring), queue_pairs).tolist()
    assert set(stripes.queue_pair) == set(range(queue_pairs))


def test_a_shortened_phase_keeps_the_load_and_its_weight_gives_back_the_bytes():
    arrivals = traffic.poisson(4, 1e5, load=0.5, duration_us=20_000)
    ((weight, short),) = Workload(arrivals).shortened(star(4), 1000).phases
    assert short.start_us.max() == pytest.approx(1000)
    assert weight * short.bytes == pytest.approx(arrivals.bytes)


@pytest.mark.parametrize("shares", [None, expert_shares(64, skew=0.3)])
def test_a_thinned_all_to_all_loads_each_link_as_the_whole_does(shares):
    fabric, whole = leaf_spine(8, 8), traffic.all_to_all(64, 64e6, shares=shares)

    def loads(messages, ecmp_seed):
        ports = route(Scenario(fabric, messages, ecmp_seed=ecmp_seed)).data
        return np.bincount(ports.ravel() + 1, np.repeat(messages.bytes, ports.shape[1]))[1:]

    ((weight, few),) = Workload(whole).thinned(fabric, 1000, ecmp_seed=3).phases
    assert (weight, len(few)) == (1, pytest.approx(1000, rel=0.05))
    assert sent(few) == pytest.approx(sent(whole))
    error = loads(few, ecmp_seed=4) / loads(whole, ecmp_seed=3) - 1
    assert error.std() < 0.05  # a random quarter of 60 messages a link would give 0.22


def test_traffics_that_share_a_fabric_share_no_queue_pair():
    one = Workload(Traffic.of(0, 1, 5))
    assert Workload.merge([one] * 3, star(2)).traffic.queue_pair.tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: traffic.all_to_all(60_000, 1), "over the limit"),
        (lambda: traffic.all_reduce(60_000, 1), "coarsen it with `rounds`"),
        (lambda: traffic.poisson(4, 1, load=1, duration_us=1e9), "shorten the duration"),
        (lambda: traffic.repeat(Traffic.of(0, 1, 1), 10**12), "repeat it less"),
        (lambda: traffic.striped(Traffic.of(0, 1, 1), 10**12), "fewer queue pairs"),
        (lambda: traffic.parameter_server(2, [5], 1, iterations=10**12), "fewer iterations"),
        (lambda: traffic.all_gather([0, 1, 1], 1), "host 1 is among the hosts twice"),
        (lambda: traffic.all_gather([[0, 1], [2]], 1), "same size"),
        (lambda: traffic.all_gather(5, 1, fabric=star(4)), "4 is none of the fabric's"),
        (lambda: traffic.all_reduce(4, 1, algorithm="rings"), "did you mean 'ring'"),
        (lambda: traffic.incast([0, 1], 1, 1), "both the receiver and a sender"),
        (lambda: Workload(traffic.all_gather(4, 1)).thinned(star(4), 8), "wait for no others"),
        (lambda: Workload(traffic.all_to_all(4, 1)).thinned(star(4), 7), "8 or more"),
        (lambda: traffic.Sizes.of([1, 2], [10, 50]), "must end at 100"),
    ],
)
def test_impossible_traffic_is_refused(build, message):
    with pytest.raises(InputError, match=message):
        build()

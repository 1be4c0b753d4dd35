import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from difffabric import InputError
from difffabric.formats.workloads.messages import read_messages, read_sizes
from difffabric.traffic.graph import OWN_QUEUE_PAIR


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    path = tmp_path_factory.mktemp("messages") / "table.csv"

    def saved(text, encoding="utf-8"):
        path.write_bytes(text.encode(encoding))
        return path

    return saved


@given(
    st.lists(
        st.tuples(st.integers(0, 99), st.integers(0, 10**12), st.integers(0, 10**6)),
        min_size=1,
        max_size=5,
    ),
    st.sampled_from(",;\t"),
    st.sampled_from(["\n", "\r\n", "\n\n"]),
    st.sampled_from(["utf-8", "utf-8-sig"]),
    st.sampled_from(["", "Traffic of Tuesday"]),
    st.sampled_from([str.lower, str.upper]),
)
def test_a_table_reads_the_same_however_it_was_saved(
    saved, rows, comma, end, encoding, title, case
):
    lines = [["src", "dst", "bytes", "start_us", "after"]]
    for place, (src, size, start) in enumerate(rows):
        lines.append([src, src + 1, size, start / 4, " ".join(map(str, range(place)))])
    text = end.join([title, *(comma.join(map(str, line)) for line in lines)])
    traffic = read_messages(saved(case(text), encoding))
    assert list(zip(traffic.src, traffic.bytes, 4 * traffic.start_us, strict=True)) == rows
    assert traffic.after(len(rows) - 1).tolist() == list(range(len(rows) - 1))


def test_messages_wait_for_ids_in_any_order(saved):
    traffic = read_messages(
        saved(
            "id,source,destination,bytes,after,gap_us,path,queue_pair\n"
            'pull,1,0,5,"push, 7",2.5,4 6 5,\npush,0,1,5,7.0,,,3\n7,2,1,5,,,,0\n'
        )
    )
    assert traffic.ids == ("pull", "push", "7")
    assert [traffic.after(i).tolist() for i in range(3)] == [[1, 2], [2], []]
    assert (traffic.gap_us[0], traffic.path[0].tolist()) == (2.5, [4, 6, 5])
    assert traffic.queue_pair.tolist() == [OWN_QUEUE_PAIR, 3, 0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("src,dst,bytes\n", "no messages"),
        ("src,dst,byts\n0,1,5", "did you mean 'bytes'"),
        ("src,dst,bytes\n0,1,5\n0,1,-5", "line 3: bytes must be 0 or more"),
        ("src,dst,bytes\n0,1,5\n0,70000,5", "line 3: dst must be from 0 to 65,535"),
        ("src,dst,bytes,start_us\n0,1,5,1.7e15", "line 2: start_us must be from 0"),
        ("src,dst,bytes,start_time\n0,1,5,1", "line 2: the start_time '1' needs a unit"),
        ("src,dst,bytes,after\n0,1,5,9", "line 2: after: no message has the id '9'"),
        ("src,dst,bytes,after\n0,1,5,1\n1,0,5,0", "table.csv: .*circle"),
        ("src,dst,bytes,path\n0,1,5,leaf", "line 2: path: 'leaf' is not"),
        ("id,src,dst,bytes\n1,0,1,5\n2,1,2,5\nTotal,1,3,10", "line 4: .*row of totals"),
        ("id,src,dst,bytes\na,0,1,5\na,1,0,5", "line 3: the id 'a' is empty or taken"),
    ],
)
def test_a_mistake_in_a_table_is_named_with_its_line(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_messages(saved(text))


@pytest.mark.parametrize(
    "text", ["0 0\n1000 50\n3000 100", "bytes;cdf\r\n0;0\r\n1000;0,5\r\n3000;1"]
)
def test_a_size_distribution_is_in_percent_or_in_shares(saved, text):
    assert read_sizes(saved(text)).mean_bytes == 1250


def test_the_published_size_distributions_load(samples):
    for path in (samples / "hpcc" / "sizes").iterdir():
        assert read_sizes(path).bytes[-1] == np.loadtxt(path)[-1, 0]

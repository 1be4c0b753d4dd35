import pytest
from hypothesis import given
from hypothesis import strategies as st

from difffabric import InputError, units

READERS = [units.gbps, units.size_bytes, units.time_us, units.count, units.share, units.number]


@pytest.mark.parametrize(
    "text",
    [
        *("100G", "100g", "100Gbps", "100 Gb/s", "100gbps", "100 Gbit/s", "100GbE", " 100\xa0Gb "),
        *("100000 Mbps", "0.1 Tbps", "1e11 bps", "12.5 GB/s", "12,5 GBps", "100 GBIT/S"),
    ],
)
def test_every_spelling_of_100_gigabits(text):
    assert units.gbps(text) == 100


@pytest.mark.parametrize(
    ("read", "text", "expected"),
    [
        (units.size_bytes, "32 MiB", 33_554_432),
        (units.size_bytes, "32mib", 33_554_432),
        (units.size_bytes, "4 MB", 4_000_000),
        (units.size_bytes, "1.5kB", 1_500),
        (units.size_bytes, "1,000,000 bytes", 1_000_000),
        (units.time_us, "1000ns", 1),
        (units.time_us, "0.001ms", 1),
        (units.time_us, "2 µs", 2),
        (units.time_us, "2 S", 2_000_000),
        (units.count, "70B", 70e9),
        (units.share, "30 %", 0.3),
        (units.share, "1/256", 0.00390625),
        (units.number, "1.234", 1.234),
        (units.number, "0,125", 0.125),
        (units.number, "1.234.567", 1_234_567),
        (units.number, "1.234,5", 1234.5),
        (units.number, "1,234.5", 1234.5),
        (units.number, "1 234", 1234),
        (units.number, "3.00E+06", 3e6),
        (units.number, "1,6E+07", 1.6e7),
        (units.number, "1'000'000", 1e6),
        (units.number, "−2", -2),
        (units.natural, "1,500", 1500),
    ],
)
def test_quantities_take_their_written_value(read, text, expected):
    assert read(text) == expected


@pytest.mark.parametrize(
    ("read", "text", "cause"),
    [
        (units.gbps, "100GBPS", "bits or bytes"),
        (units.gbps, "100 GB", "bits or bytes"),
        (units.gbps, 100, "needs a unit"),
        (units.gbps, "1 us", "no speed"),
        (units.size_bytes, "32 Mb", "in bits"),
        (units.size_bytes, "32 mbit", "in bits"),
        (units.size_bytes, "32M", "MB .1000s. or MiB"),
        (units.size_bytes, "1 GB/s", "no size"),
        (units.time_us, "5", "needs a unit"),
        (units.number, "1,000", "write 1000 or 1$"),
        (units.natural, "1.500", "write 1500 or 1.5"),
        (units.natural, "1.5", "not a whole number"),
        (units.natural, "-1", "0 or more"),
        (units.number, "1,2,3", "not a number"),
        (units.number, "", "not a number"),
        (units.number, "1 2", "not a number"),
        (units.number, "nan", "not a number"),
        (units.number, "1e999", "too large"),
        (units.number, True, "not a number"),
    ],
)
def test_ambiguous_text_is_refused_with_its_cause(read, text, cause):
    with pytest.raises(InputError, match=cause):
        read(text)


@given(st.floats(allow_nan=False, allow_infinity=False))
def test_any_float_reads_back(value):
    assert units.number(repr(value)) == value


def test_a_bare_number_takes_the_callers_unit():
    assert units.gbps("25000000000", "bps") == 25
    assert units.size_bytes(32, "MiB") == 2**25
    assert units.time_us("3 ms", "s") == 3000


@given(st.integers(1, 10**6), st.sampled_from("kMGT"), st.sampled_from(["ps", "/s"]))
def test_bytes_a_second_are_eight_times_bits(amount, prefix, per):
    assert units.gbps(f"{amount}{prefix}B{per}") == 8 * units.gbps(f"{amount} {prefix}b{per}")


@given(st.text("0123456789.,_ '+-eEGMkKiBb/sp%u", max_size=10) | st.text(max_size=6))
def test_any_text_is_a_finite_number_or_an_input_error(text):
    for read in READERS:
        try:
            assert abs(read(text)) < float("inf")
        except InputError as error:
            assert str(error)

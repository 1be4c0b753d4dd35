import pytest

from difffabric.errors import unknown


@pytest.mark.parametrize(
    ("typed", "known"),
    [
        ("tensor_paralell", "tensor_parallel"),
        ("Leaf Spine", "leaf-spine"),
        ("leafs", "leaves"),
        ("sped", "speed"),
        ("workers", "worker"),
        ("min_rate", "min_rate_mbps"),
    ],
)
def test_a_slip_of_the_keys_gets_the_name_that_was_meant(typed, known):
    assert f"did you mean {known!r}" in str(unknown("key", typed, ["hosts", known]))


@pytest.mark.parametrize(
    ("typed", "known"),
    [
        ("context_parallel", "expert_parallel"),
        ("connectx-7", "connectx-3"),
        ("connectx", "connectx-3"),
        ("min_p2p_nchannels", "min_nchannels"),
        ("max_rate_mbps", "min_rate_mbps"),
        ("downlink_speed", "uplink_speed"),
        ("peer_row", "peer_role"),
        ("wcmp", "ecmp"),
        ("gpu17", "gpu1"),
        ("rate", "rate_to_set_on_first_cnp"),
    ],
)
def test_another_thing_is_never_suggested(typed, known):
    assert str(unknown("key", typed, [known])).endswith(f"choose from {known}")

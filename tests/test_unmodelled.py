import pytest

from difffabric import InputError, ignoring
from difffabric.errors import InputWarning
from difffabric.unmodelled import not_modelled


def test_a_refusal_gives_the_cause_the_way_on_and_the_option():
    said = "loss is not modelled; turn PFC on, or pass --ignore 'error rate' to go on without it"
    with pytest.raises(InputError, match=said):
        not_modelled("error rate", "loss is not modelled", "turn PFC on")


def test_only_what_is_named_is_ignored_and_only_inside():
    with ignoring("Weight") as outer, ignoring() as inner:
        with pytest.warns(InputWarning):
            not_modelled("weight", "averages are not modelled")
        with pytest.raises(InputError):
            not_modelled("mode", "loss is not modelled")
    assert outer == inner == ["Ignored as asked: averages are not modelled."]
    with pytest.raises(InputError):
        not_modelled("weight", "averages are not modelled")

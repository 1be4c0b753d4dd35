"""The page of `tune --out`."""

from dataclasses import replace
from html.parser import HTMLParser

import pytest
from tuning_support import incast

import difffabric
from difffabric.report import page

pytestmark = pytest.mark.slow
NAME = '<script>alert("A&B")</script>'


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.text, self.tags = "", []
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, dict(attributes)))

    def handle_data(self, data):
        self.text += data


@pytest.fixture(scope="module")
def tuned():
    scenario = incast().replace(name=NAME, cautions=[f"Mind {NAME}."])
    found = difffabric.tune(scenario, method="cma", effort=0.05)
    return replace(found, setting=found.setting.replace(g=1 / 16))


def test_the_page_stands_alone_and_keeps_names_as_text(tuned):
    shown = Page(page.tuning_page(tuned))
    assert not {"script", "link", "iframe"} & {tag for tag, _ in shown.tags}
    sources = [each[key] for _, each in shown.tags for key in ("src", "href") if key in each]
    assert [source[:22] for source in sources] == ["data:image/png;base64,"] * 3
    wanted = (
        *tuned.verdict.splitlines(),
        *tuned.reasons,
        f"Mind {NAME}.",
        f"Before and after: {NAME}",
    )
    commands = ("DCE_TCP_G_P1=960", "Save that first", "nv config apply", "EWMA_GAIN 0.0625")
    honesty = "Not validated against hardware"
    assert [
        each for each in (*wanted, "switch0>host0", *commands, honesty) if each not in shown.text
    ] == []


def test_a_setting_that_a_nic_cannot_hold_gets_the_cause_in_place_of_its_commands(tuned):
    text = Page(page.tuning_page(replace(tuned, setting=tuned.setting.replace(window=1)))).text
    assert "a ConnectX has no such parameter" in text and "DCE_TCP_G_P1" not in text
    assert "nv config apply" in text


def test_advice_to_keep_the_setting_comes_with_no_commands(tuned):
    kept = replace(tuned, refusal="no sure gain", setting=tuned.scenarios[0].setting)
    text = Page(page.tuning_page(kept)).text
    assert "The setting to keep" in text
    assert "mlxconfig" not in text


def test_a_training_job_is_shown_by_its_heaviest_phase_that_congests(tuned):
    whole = tuned.scenarios[0]
    calm = whole.traffic.replace(bytes=whole.traffic.bytes / 1000)
    job = whole.replace(traffic=calm, phases=[(9, calm), (1, whole.traffic)])
    text = Page(page.tuning_page(replace(tuned, before=(difffabric.simulate(job),)))).text
    assert "on the heaviest phase that congests" in text
    assert "The hottest links" in text


def test_today_has_one_completion_time_on_the_page(tuned):
    today_us = tuned.jobs["before_us"][0]
    assert tuned.figures.set_index("figure")["before"]["completion_us"] == pytest.approx(
        today_us, abs=1
    )
    assert tuned.baselines["completion_us"][0] == pytest.approx(today_us, abs=1)
    assert tuned.to_dict()["before"][0]["completion_us"] == pytest.approx(today_us, abs=1)
    assert "finish_us" not in Page(page.tuning_page(tuned)).text  # of the diagnosis's one run

"""Why a lane waits, and which of its ways out it takes."""

from pathlib import Path
from random import Random

import pytest

from relay.config.load import build_settings
from relay.core.keys import Key, Kind, Traits
from relay.core.model import Cause, Stage
from relay.core.pacing.blocks import Block
from relay.core.pacing.throttle import Throttle
from relay.core.verdict import trouble
from relay.delivery.target import Target
from relay.scheduler.blocks import Blocks
from relay.scheduler.lane import Lane
from relay.scheduler.limits import Limits
from relay.scheduler.overrides import Overrides
from relay.scheduler.placement import choices
from relay.scheduler.restraints import Restraints
from relay.scheduler.waits import Why

NOW = 1_800_000_000.0
SETTINGS = {
    "hostname": "relay.test",
    "sources": [{"address": "192.0.2.1"}, {"address": "192.0.2.2"}],
    "destinations": {"capped.test": {"rate": "10/h"}},
}


@pytest.fixture
def settings():
    return build_settings(SETTINGS, Path("/"))


@pytest.fixture
def restraints(settings):
    return Restraints(lambda: settings, Overrides(), Blocks(Random(0)), Limits(), lambda _: None)


@pytest.fixture
def routed(settings):
    def make(domain="one.test", mail_class="default", sender="shop.test"):
        lane = Lane(f"{domain} {mail_class} {sender} ana 0")
        lane.choices = choices(lane.key, Target(domain, "mx:site", "mx:site"), settings, None)
        return lane

    return make


def failing(key, cause=Cause.NETWORK, **more):
    return Block(key, trouble(Stage.RCPT, cause, "4.0.0", "No"), NOW, NOW, next_probe=NOW + 60, **more)


def refuse(restraints, placement, traits, cause, **more):
    key = placement.site._replace(kind=Kind.REFUSALS, traits=traits)
    restraints.blocks.blame_at(placement.site).add(failing(key, cause, **more))


def ask(restraints, lane, now=NOW):
    return restraints.why_waiting(lane, lane.choices, now)


def test_hosts_that_are_down_for_one_address_are_tried_from_the_next(restraints, routed):
    lane = routed()
    first, second = lane.choices
    assert ask(restraints, lane) is first
    restraints.blocks.outages[first.hosts] = failing(first.hosts)
    assert ask(restraints, lane) is second
    restraints.blocks.outages[second.hosts] = failing(second.hosts)
    assert [(wait.why, wait.until) for wait in ask(restraints, lane)] == [(Why.DOWN, NOW + 60)] * 2
    assert ask(restraints, lane, NOW + 60) is first
    assert restraints.terms(lane, first, NOW + 60).outages == [restraints.blocks.outages[first.hosts]]


def test_a_domains_outage_spares_its_lanes_a_look_up(restraints, routed):
    key = Key(Kind.DOMAIN, "one.test")
    restraints.blocks.outages[key] = failing(key)
    assert [wait.key for wait in restraints.why_waiting(routed(), (), NOW)] == [key]
    assert restraints.why_waiting(routed("two.test"), (), NOW) == ()


def test_a_rate_limit_is_waited_out_and_not_dodged_from_another_address(restraints, routed):
    lane, other = routed(), routed(sender="bank.test")
    throttle = Throttle(refusing=True, due=NOW + 5, needed_until=NOW + 300)
    traits = Traits(sender_domain="shop.test")
    refuse(restraints, lane.choices[0], traits, Cause.RATE_LIMITED, throttle=throttle, proved=True)
    assert [(wait.why, wait.until) for wait in ask(restraints, lane)] == [(Why.REFUSING, NOW + 5)]
    assert ask(restraints, other) is other.choices[0]
    assert restraints.terms(lane, lane.choices[0], NOW + 5).most_recipients == 1


def test_bulk_mail_leaves_part_of_a_quota_to_other_mail(restraints, routed):
    bulk, other = routed("capped.test", "bulk"), routed("capped.test")
    terms = restraints.terms(bulk, bulk.choices[0], NOW)
    assert terms.most_recipients == 8
    terms.limits[0].charge(8, NOW)
    assert [wait.why for wait in ask(restraints, bulk)] == [Why.OVER_QUOTA]
    assert restraints.terms(other, ask(restraints, other), NOW).most_recipients == 2

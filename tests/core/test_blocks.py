"""Whom refusals are blamed on, and when a block lets mail go."""

from itertools import count
from random import Random

import msgspec
import pytest

from relay.core.keys import ANY_MAIL, Key, Kind, Traits
from relay.core.model import NEVER, Cause, Message, Outcome, Recipient, Scope, Stage, Verdict
from relay.core.pacing.blame import Blame, Offer
from relay.core.pacing.blocks import Block, Pick, Stock
from relay.core.pacing.throttle import Throttle
from relay.core.pacing.tries import Novelty, Tries

NOW = 1_800_000_000.0


def mail(domain="one", sender="shop"):
    return Traits(domain, f"user of {sender}", sender, sender)


class Site:
    """Tells a `Blame` of one transaction at a time."""

    def __init__(self):
        self.blame, self.now, self._ids = Blame(Key(Kind.SITE, "mx:one"), Random(0)), NOW, count(1)

    def take(self, mailbox, traits, **more):
        return self._offer(mailbox, traits, None, **more)

    def refuse(self, mailboxes, traits, cause=Cause.RATE_LIMITED, scope=Scope.SITE):
        outcome = Outcome(Verdict.RETRY, Stage.RCPT, "4.7.1", "451 No", cause=cause, scope=scope)
        return [self._offer(mailbox, traits, outcome) for mailbox in mailboxes][-1]

    def _offer(self, mailbox, traits, outcome, after=None):
        self.now += 0.001
        message = Message(number := next(self._ids), 1, "app@shop", "default", self.now, NEVER, 0)
        rows = [Recipient(number, message, f"{mailbox}@{traits.domain}", "lane", self.now, NEVER)]
        after = self.blame.evidence.refusals if after is None else after
        fates = ([], [(outcome, rows)]) if outcome else (rows, [])
        offer = Offer("lane", traits, self.now, after, False, (10, 30), Throttle(), *fates)
        return self.blame.learn(offer, self.now)

    def holds(self, traits):
        block = self.blame.block_for(traits)
        return bool(block and block.is_refusing(self.now))


@pytest.fixture
def site():
    return Site()


def test_one_mailbox_is_one_piece_of_evidence(site):
    site.refuse("a" * 100, mail())
    assert not site.blame.blocks


def test_several_mailboxes_hold_only_mail_like_theirs(site):
    lesson = site.refuse("abc", mail())
    assert len(lesson.wake) == 2  # The first two wait for the block now, and not for their own schedule.
    assert site.holds(mail()) and not site.holds(mail("two")) and not site.holds(mail(sender="bank"))


def test_a_block_widens_as_other_mail_is_refused(site):
    site.refuse("abc", mail())
    site.refuse("d", mail("two"))
    assert site.holds(mail("three")) and not site.holds(mail(sender="bank"))
    site.refuse("e", mail(sender="bank"))
    assert list(site.blame.blocks) == [ANY_MAIL]


def test_words_about_a_sender_never_hold_another(site):
    for sender in ("shop", "bank"):
        site.refuse("abc" if sender == "shop" else "def", mail(sender=sender), scope=Scope.SENDER)
    assert site.holds(mail(sender="bank")) and not site.holds(mail(sender="club"))


def test_a_success_of_unlike_mail_narrows_the_blame(site):
    site.refuse("abc", mail("bad"))
    site.refuse("def", mail("worse"))
    site.take("g", mail())
    site.refuse("h", mail("bad"))
    assert site.holds(mail("bad")) and not site.holds(mail())


def test_a_success_of_mail_that_was_refused_too_does_not_split_a_limit(site):
    site.refuse("abc", mail("one"))
    site.refuse("def", mail("two"))
    site.take("g", mail("one"))
    site.refuse("h", mail("two"))
    assert [pattern.domain for pattern in site.blame.blocks] == [None]


@pytest.mark.parametrize("cause", [Cause.RATE_LIMITED, Cause.REPUTATION])
def test_a_transaction_that_was_under_way_ends_no_block(site, cause):
    site.refuse("abc", mail(), cause)
    site.take("d", mail(), after=0)
    assert site.holds(mail())
    site.take("e", mail())
    assert not site.holds(mail())


@pytest.mark.parametrize(("taken", "is_paced"), [("a", True), ("z", False)])
def test_only_a_mailbox_that_is_refused_and_then_taken_proves_a_limit(site, taken, is_paced):
    site.refuse("abc", mail())
    site.now += 10
    site.take(taken, mail())
    assert site.blame.block_for(mail()).proved is is_paced


def test_a_limit_that_two_senders_met_spares_a_third_until_it_is_refused(site):
    site.refuse("abc", mail())
    site.refuse("def", mail(sender="bank"))
    site.take("a", mail())
    block = site.blame.block_for(club := mail(sender="club"))
    assert block.proved and block.spares(club) and not block.spares(mail())
    site.refuse("g", club)
    assert not block.spares(club)


def test_a_reputation_block_that_relents_and_returns_is_paced(site):
    site.refuse("abc", mail(), Cause.REPUTATION)
    assert site.blame.block_for(mail()).throttle is None
    site.take("a", mail())
    site.refuse("def", mail(), Cause.REPUTATION)
    assert site.blame.block_for(mail()).throttle


def test_a_site_that_takes_only_what_it_refused_long_ago_greylists(site):
    site.refuse("abc", mail(), Cause.OTHER)
    site.now += 301
    site.refuse("d", mail(), Cause.OTHER)
    assert site.blame.block_for(mail()).turn(Stock(True, True), site.now, urgent=False)[1] is Pick.REPEAT
    site.take("a", mail())
    (advice,) = site.refuse("efg", mail(), Cause.OTHER).advice.values()
    assert 300 <= advice.greylisted_for < 310 and not site.blame.blocks


def test_one_probe_goes_at_each_step_of_a_back_off(site):
    site.refuse("abc", mail(), Cause.REPUTATION)
    block = site.blame.block_for(mail())
    for step in (10, 30, 30):
        assert block.probe_at(site.now, urgent=False) - site.now == pytest.approx(step, rel=0.11)
        site.now = block.next_probe
        site.refuse("a", mail(), Cause.REPUTATION)
    block.started(site.now, mail(), 1, urgent=False)
    assert block.probe_at(site.now + 3600, urgent=True) == NEVER


def test_a_block_that_has_just_reopened_starts_gently(site):
    site.refuse("abc", mail())
    site.take("d", mail())
    block = site.blame.block_for(mail())
    block.started(site.now, mail(), 1, urgent=False)
    assert block.probe_at(site.now, urgent=False) == NEVER
    assert block.probe_at(site.now, urgent=True) == site.now


def test_a_stored_block_keeps_its_times_and_names_no_mailbox(site):
    site.refuse("abc", mail())
    block = site.blame.block_for(mail())
    restored = msgspec.json.decode(block.stored(), type=Block)
    assert restored.probe_at(site.now, urgent=False) == block.probe_at(site.now, urgent=False) > site.now
    assert "a@one" not in block.stored()


def test_a_bad_senders_many_domains_leave_another_sender_its_try():
    tries = Tries()
    for n in range(50):
        if tries.free_at(novelty := tries.novelty(mail(f"d{n}"))) <= NOW:
            tries.use(novelty, NOW)
            tries.refused(mail(f"d{n}"))
    assert tries.free_at(tries.novelty(mail("new"))) > NOW
    assert tries.novelty(mail("new", "bank")) is Novelty.SENDER and tries.free_at(Novelty.SENDER) <= NOW


def test_a_mailbox_that_keeps_losing_the_race_for_a_limit_is_soon_tried_again(site):
    site.refuse("abc", mail())
    site.take("a", mail())
    advice = []
    for other in "defgh":
        advice.append(next(iter(site.refuse(["unlucky"], mail()).advice.values()), None))
        site.take(other, mail())
    assert [bool(one.held_by) for one in advice[:2]] == [True, True]
    assert [one and one.retry_in for one in advice[2:]] == [5, 20, None]

"""The same model beside three relays, while they die, are cut off, and lose the answers to commits."""

import pytest
from hypothesis import strategies as st
from hypothesis.stateful import precondition, rule

from tests.model.cluster import RELAYS, LocalCluster
from tests.model.test_queue import Queue, play
from tests.postgres import postgres  # noqa: F401

ANY_RELAY = st.integers(0, RELAYS - 1)


class SharedQueue(Queue):
    def __init__(self, url):
        self.url = url
        super().__init__()

    def make_relay(self, **settings):
        return LocalCluster(self.folder, self.url, **settings)

    def check_memory(self):
        for member in self.relay.present:
            lanes = member.relay.scheduler.backlog.lanes.values()
            assert not any(lane.waiting or lane.busy or lane.loading for lane in lanes)

    @rule(number=ANY_RELAY)
    def clients_turn_to(self, number):
        self.relay.talk_to(number)

    @rule(number=ANY_RELAY, mishap=st.sampled_from(["before", "after", "late"]))
    def a_commit_will_be_cut(self, number, mishap):
        self.relay.call(self.relay.members[number].link.at_next_commit, mishap)

    @precondition(lambda self: self.rows and len(self.relay.present) == RELAYS)
    @rule(number=ANY_RELAY, action=st.sampled_from([None, "cancel", "hold", "retry"]))
    def a_relay_dies(self, number, action):
        """The operator acts while it still has its leases."""
        relay, member = self.relay, self.relay.members[number]
        relay.call(relay.kill, member)
        if action:
            self.act_on(action, newest=2)
        relay.call(relay.end_lease, member)
        relay.call(relay.start_again, member)
        relay.settle()
        self.play(relay.now())

    @rule(number=ANY_RELAY)
    def a_relay_is_cut_off_or_comes_back(self, number):
        relay = self.relay
        if absent := [member for member in relay.members if not member.is_present]:
            relay.call(relay.bring_back, absent[0])
        else:
            relay.call(relay.cut_off, relay.members[number])
            relay.call(relay.end_lease, relay.members[number])
        relay.settle()


@pytest.mark.timeout(600)
def test_three_relays_agree_with_the_model(postgres):  # noqa: F811
    play(lambda: SharedQueue(postgres.new_database()), examples=3)

"""A short crash campaign, and the proof that its ledger can fail."""

import contextlib
import math
import sqlite3
from functools import partial

import pytest

from scripts.campaign.cluster import ClusterRound
from scripts.campaign.ledger import ClusterLedger, Fault, Ledger, Submission, digest
from scripts.campaign.rounds import Round
from scripts.campaign.snapshot import Snapshot, take_snapshot
from tests.postgres import postgres  # noqa: F401

UNEXPLAINED = "repeat that no fault explains"
RAW = b"Message-ID: <1@app.test>\r\n\r\nHello\r\n"
KEY = ("<1@app.test>", "ana@one.test")


@pytest.mark.parametrize("delays", [0, 0.02])
async def test_kills_lose_no_mail(tmp_path, delays):
    figures, problems = await Round(tmp_path, seed=1, delays=delays).play(kills=6)
    assert problems == []
    assert figures["kills"] == 6 and figures["recipients delivered"] and figures["webhook events"]


@pytest.mark.timeout(600)
async def test_a_cluster_loses_no_mail_to_any_kind_of_fault(tmp_path, postgres):  # noqa: F811
    figures, problems = await ClusterRound(tmp_path, 1, postgres, delays=0.005).play(faults=11)
    # How long things take depends on what else the machine is doing, so only the full campaign judges that.
    assert [one for one in problems if not one.startswith(("intake held up", "due mail waited"))] == []
    assert sum(name.startswith("faults: ") for name in figures) == 11 and figures["recipients delivered"]


async def test_the_ledger_catches_mail_that_vanishes_from_the_queue(tmp_path):
    def execute(data_dir, sql):
        with contextlib.closing(sqlite3.connect(data_dir / "queue.db")) as db, db:
            db.execute(sql)

    # Receivers never take some of the recipients, so this loses mail however far the relay has got.
    pretend = "UPDATE recipients SET state = 'delivered', finished = 1 WHERE state <> 'delivered'"
    _, problems = await Round(tmp_path, seed=2, meddle=partial(execute, sql=pretend)).play(kills=2)
    assert any(problem.startswith("lost, though marked delivered") for problem in problems)

    data_dir = tmp_path / "data"
    execute(data_dir, "INSERT INTO bodies VALUES (1, 1, 0, 0, '', x'', x'', 0, 0)")
    (data_dir / "bodies" / "stray").touch()
    assert {"of 0000000000000001", "stray"} <= set(take_snapshot(data_dir).orphans)


def verdict(
    arrivals=(("mx", 1),), *, raw=RAW, earlier=None, rows=None, heard=2, open_at_kill=None, faults=None,
    stopped_at=math.inf, pending_actions=0, orphans=(),
):  # fmt: skip
    """The kinds of problem in a story of one message, which by default is simply delivered."""
    ledger = Ledger(open_at_kill=open_at_kill or {}) if faults is None else ClusterLedger(faults=faults)
    ledger.submissions[KEY[0]] = Submission(
        KEY[0], "app@app.test", [KEY[1]], digest(RAW), set(), queue_id="1", stopped_at=stopped_at
    )
    rows = {KEY: ("delivered", 2.0)} if rows is None else rows
    for connection in arrivals:
        ledger.arrived(connection, [KEY[1]], raw, offered_at=10.0, relay=f"relay{connection[1]}")
    for number, kind in enumerate(["accepted", rows.get(KEY, "x")[0]][:heard], 1):
        ledger.heard({"id": number, "type": kind, "message_id": KEY[0], "recipient": KEY[1]})
    if earlier:
        ledger.check_between_lives(Snapshot({KEY: earlier}))
    ledger.close(Snapshot(rows, {1, 2}, list(orphans), pending_actions))
    return {problem.partition(":")[0] for problem in ledger.problems}


def test_the_ledger_allows_a_repeat_for_a_connection_that_a_kill_cut():
    assert verdict() == verdict([("mx", 1), ("mx", 2)], open_at_kill={0: 1}) == set()


def test_the_ledger_allows_mail_in_flight_at_its_cancel_and_a_repeat_by_an_heir():
    assert verdict(stopped_at=11.0) == set()
    assert verdict([("mx", 1), ("mx", 2)], faults=[Fault("relay1", 0, math.inf)]) == set()


@pytest.mark.parametrize(
    ("story", "problem"),
    [
        ({"arrivals": []}, "lost, though marked delivered"),
        ({"arrivals": [], "rows": {}}, "lost from the queue"),
        ({"raw": RAW[:-3]}, "altered"),
        ({"arrivals": [], "rows": {KEY: ("queued", 0)}}, "never finished"),
        ({"arrivals": [], "rows": {KEY: ("failed", 2.0)}}, "0 bounces"),
        ({"arrivals": [], "rows": {KEY: ("failed", 2.0)}}, "failed without cause"),
        ({"arrivals": [], "rows": {KEY: ("cancelled", 2.0)}}, "cancelled unasked"),
        ({"rows": {KEY: ("failed", 2.0)}}, UNEXPLAINED),
        ({"arrivals": [("mx", 1), ("mx", 2)]}, UNEXPLAINED),
        ({"arrivals": [("mx", 1), ("mx", 1)], "open_at_kill": {0: 1}}, UNEXPLAINED),
        ({"arrivals": [("mx", 1), ("mx", 2), ("mx", 3)], "open_at_kill": {0: 1}}, "repeats past the bound"),
        ({"earlier": ("failed", 1.0)}, "terminal row came back"),
        ({"stopped_at": 9.0}, "sent after it was cancelled or replaced"),
        ({"pending_actions": 1}, "actions never carried out"),
        ({"arrivals": [("mx", 1), ("mx", 2)], "faults": [Fault("relay3", 0, math.inf)]}, UNEXPLAINED),
        ({"arrivals": [("mx", 1), ("mx", 2)], "faults": [Fault("relay1", 0, 1)]}, UNEXPLAINED),
        ({"arrivals": [("mx", 1)] * 3, "faults": [Fault("relay1", 0, math.inf)]}, "repeats past the bound"),
        ({"orphans": ["stray"]}, "orphaned body"),
        ({"heard": 1}, "events missed by the webhook"),
    ],
)
def test_the_ledger_names_each_broken_promise(story, problem):
    assert problem in verdict(**story)

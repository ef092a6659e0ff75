"""The next message's envelope follows a final dot in the same flight, at hosts that can take it."""

import socket
import socketserver
import threading

import pytest

from relay.core.model import Action
from relay.delivery import transaction
from relay.delivery.pipelining import EarlyEnvelopes
from relay.scheduler.overrides import Override

END = b"\r\n.\r\n"


class Host(socketserver.ThreadingTCPServer):
    """`behind_dot` says what it does about commands that arrive with a final dot."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Conversation)
        self.behind_dot = "answers"
        self.dot_replies = {}  # By recipient: a reply, or a function that gives one.
        self.early_replies = {}  # By verb: what it says instead, if the command came behind a dot.
        self.closes_after = 0  # Messages on one connection.
        self.taken, self.early = [], []


class Conversation(socketserver.BaseRequestHandler):
    def handle(self):
        self.unread, self.recipients, self.is_early, self.messages = b"", [], False, 0
        self.request.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        try:
            self.request.sendall(b"220 host.test\r\n")
            while True:
                self.request.sendall(self.answer(self.until(b"\r\n").decode()))
        except OSError:
            pass

    def until(self, end, *, only_last=False):
        while not (self.unread.endswith(end) if only_last else end in self.unread):
            if not (more := self.request.recv(65536)):
                raise ConnectionError
            self.unread += more
        found, _, self.unread = self.unread.partition(end)
        return found

    def answer(self, command):
        if self.is_early and (reply := self.server.early_replies.get(command[:4])):
            return reply
        if command.startswith("EHLO"):
            return b"250-host.test\r\n250 PIPELINING\r\n"
        if command.startswith("MAIL"):
            self.recipients = []
        elif command.startswith("RCPT"):
            if "<nobody" in command:
                return b"550 5.1.1 No such user\r\n"
            self.recipients.append(command[9:].partition(">")[0])
        elif command == "DATA":
            if not self.recipients:
                return b"503 5.5.1 No valid recipients\r\n"
            self.request.sendall(b"354 Go on\r\n")
            return self.message()
        elif command not in ("RSET", "QUIT"):
            return b"500 5.5.1 Unknown command\r\n"
        return b"250 OK\r\n"

    def message(self):
        host = self.server
        body = self.until(END, only_last=host.behind_dot == "misses the dot")
        assert b"MAIL FROM" not in body
        self.is_early, self.messages = bool(self.unread), self.messages + 1
        if self.unread:
            host.early.append(self.unread)
            if host.behind_dot == "forgets the message":
                return b""
            if host.behind_dot == "refuses the message":
                return b"554 5.5.0 No thanks\r\n"
            self.unread = {"drops them": b"", "garbles them": self.unread[2:]}.get(
                host.behind_dot, self.unread
            )
        reply = host.dot_replies.get(self.recipients[0], b"250 Taken\r\n")
        reply = reply() if callable(reply) else reply
        if reply.startswith(b"250"):
            host.taken += self.recipients
        if self.unread and host.behind_dot == "objects and closes":
            self.request.sendall(reply + b"554 SMTP synchronization error\r\n")
            raise ConnectionError
        if self.messages == host.closes_after:
            self.request.sendall(reply)
            raise ConnectionError
        return reply * 2 if self.unread and host.behind_dot == "answers the dot twice" else reply


@pytest.fixture
def host():
    with Host() as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def relay_settings(host):
    route = {"name": "out", "hosts": [f"127.0.0.1:{host.server_address[1]}"], "tls": "off", "connections": 1}
    return {"routes": [route]}


@pytest.fixture(autouse=True)
def _always_prompt(monkeypatch):
    monkeypatch.setattr(transaction, "PROMPT", 60)  # However loaded the machine is.


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(transaction, "EARLY_PATIENCE", 0.1)


def backlog(relay, count, each=1, *, unknown=()):
    """Gives the queue ids and the recipients of so many messages, which all start to go at once."""
    controls = relay.app.scheduler.controls
    relay.call(controls.set_override, Override("*"))
    people = [
        [f"{'nobody' if n in unknown else 'u'}{n}.{k}@one.test" for k in range(each)] for n in range(count)
    ]
    names = [relay.send(some) for some in people]
    relay.call(controls.resume, "*")
    return names, [one for some in people for one in some]


def all_finished(relay):
    relay.until(lambda: all(row.finished for row in relay.rows()))


@pytest.mark.parametrize("each", [1, 3])
def test_a_backlog_takes_one_flight_a_message(relay, host, each):
    _, people = backlog(relay, 12, each)
    all_finished(relay)
    assert host.taken == people
    assert len(host.early) == 10  # The first dot shows that the host is prompt, and nothing follows the last.
    assert {row.attempts for row in relay.rows()} == {1}


@pytest.mark.usefixtures("impatient")
@pytest.mark.parametrize(
    "fault",
    ["drops them", "garbles them", "refuses the message", "objects and closes", "answers the dot twice"],
)
def test_a_host_that_mishandles_it_gets_each_message_once_and_is_remembered(relay, host, fault):
    host.behind_dot = fault
    _, people = backlog(relay, 8)
    all_finished(relay)
    relay.reload(log={"level": "debug"})
    backlog(relay, 4)
    all_finished(relay)
    assert sorted(host.taken) == sorted(people + people[:4])
    assert len(host.early) == 1
    assert {(row.state, row.attempts) for row in relay.rows()} == {("delivered", 1)}

    host.behind_dot = "answers"
    relay.advance("6m")
    backlog(relay, 4)
    all_finished(relay)
    assert len(host.early) > 1


@pytest.mark.usefixtures("impatient")
def test_a_host_that_misses_the_dot_delays_one_message(relay, host, monkeypatch):
    monkeypatch.setattr(transaction, "TRIAL_PATIENCE", 0.3)
    host.behind_dot = "misses the dot"
    _, people = backlog(relay, 8)
    relay.until(lambda: len(host.taken) == 7)
    relay.advance("10m")
    assert sorted(host.taken) == people
    assert len(relay.events("deferred")) == 1


@pytest.mark.parametrize("verb", ["MAIL", "RCPT", "DATA"])
@pytest.mark.parametrize("reply", [b"554 5.7.1 Protocol violation\r\n", b"451 4.7.0 Wait your turn\r\n"])
def test_a_refusal_of_any_early_command_in_the_trial_is_not_believed(relay, host, verb, reply):
    host.early_replies = {verb: reply}
    _, people = backlog(relay, 8)
    relay.until(lambda: all(row.attempts for row in relay.rows()))
    assert {(row.state, row.attempts) for row in relay.rows()} == {("delivered", 1)}
    assert (host.taken, len(host.early)) == (people, 1)


@pytest.mark.parametrize("verb", ["MAIL", "RCPT", "DATA"])
def test_a_host_may_begin_to_object_after_the_trial(relay, host, verb):
    objection = {verb: b"550 5.5.0 Improper use of pipelining\r\n"}
    host.dot_replies["u3.0@one.test"] = lambda: host.early_replies.update(objection) or b"250 Taken\r\n"
    _, people = backlog(relay, 8)
    all_finished(relay)
    assert (host.taken, len(host.early)) == (people, 3)


def test_unknown_recipients_fail_and_do_not_end_early_envelopes(relay, host):
    backlog(relay, 12, unknown=[4])
    all_finished(relay)
    assert [row.address for row in relay.rows() if row.state == "failed"] == ["nobody4.0@one.test"]
    assert b"<u11.0@one.test>" in b"".join(host.early)


def test_a_host_that_closes_after_some_messages_is_still_sent_envelopes_early(relay, host):
    host.closes_after = 4
    _, people = backlog(relay, 12)
    all_finished(relay)
    assert (host.taken, len(host.early)) == (people, 10)


@pytest.mark.parametrize("is_trial", [True, False])
def test_the_reply_to_an_early_mail_command_is_not_taken_for_an_acceptance(relay, host, is_trial):
    if is_trial:
        host.behind_dot = "forgets the message"
    else:
        replies = iter([b"Scanner failed\r\n", b"250 Taken\r\n"])
        host.dot_replies["u4.0@one.test"] = lambda: next(replies)
    _, people = backlog(relay, 8)
    relay.until(lambda: all(row.attempts for row in relay.rows()))
    relay.advance("10m")
    all_finished(relay)
    assert sorted(host.taken) == people


def test_nor_is_it_when_the_early_recipient_is_unknown(relay, host):
    replies = iter([b"Scanner failed\r\n", b"250 Taken\r\n"])
    host.dot_replies["u4.0@one.test"] = lambda: next(replies)
    backlog(relay, 8, unknown=[5])
    relay.until(lambda: all(row.attempts for row in relay.rows()))
    relay.advance("10m")
    assert "u4.0@one.test" in host.taken


def test_envelopes_that_were_already_on_their_way_do_not_undo_a_failure():
    early = EarlyEnvelopes()
    early.is_prompt = True
    early.sent(0)
    early.worked()
    early.sent(1)
    early.sent(1)
    early.failed(2, lost_dot=True)
    early.worked()
    assert not early.may_send(3600)


def test_each_reply_goes_to_its_own_message(relay, host):
    host.dot_replies = {"u4.0@one.test": b"554 5.7.1 Message rejected as spam\r\n"}
    _, people = backlog(relay, 8)
    all_finished(relay)
    assert [row.address for row in relay.rows() if row.state == "failed"] == ["u4.0@one.test"]
    assert [one for one in host.taken if one in people] == people[:4] + people[5:]


def held_at_the_dot(relay, host, recipient):
    reached, go_on = threading.Event(), threading.Event()
    host.dot_replies[recipient] = lambda: reached.set() or (go_on.wait(30) and b"250 Taken\r\n")
    names, people = backlog(relay, 6)
    assert reached.wait(30)
    assert b"<u4.0@one.test>" in host.early[-1]
    return names, people, go_on


def test_a_message_whose_envelope_has_gone_can_still_be_cancelled(relay, host):
    names, people, go_on = held_at_the_dot(relay, host, "u3.0@one.test")
    relay.call(relay.app.scheduler.act, Action.CANCEL, [relay.rows(names[4])[0].id])
    go_on.set()
    all_finished(relay)
    assert host.taken == people[:4] + people[5:]
    assert relay.rows(names[4])[0].state == "cancelled"


@pytest.mark.usefixtures("impatient")
def test_a_slow_message_does_not_keep_the_next(relay, host):
    _, people, go_on = held_at_the_dot(relay, host, "u3.0@one.test")
    route = relay.app.settings.routes[0]
    relay.reload(routes=[{"name": "out", "hosts": [str(route.hosts[0])], "tls": "off", "connections": 2}])
    relay.until(lambda: len(host.taken) == 5)
    go_on.set()
    all_finished(relay)
    assert sorted(host.taken) == people


def test_a_stop_sends_no_body_after_the_envelope(relay, host):
    _, people, go_on = held_at_the_dot(relay, host, "u3.0@one.test")
    threading.Timer(0.1, go_on.set).start()
    relay.restart()
    all_finished(relay)
    assert host.taken == people

"""Mail, and receivers that speak SMTP without a socket. A receiver's troubles decide what it answers."""

from dataclasses import dataclass, field

SILENCE, NO_CONNECTION, HANG_UP = "(silence)", "(no connection)", "(hangs up)"


@dataclass(eq=False)
class Mail:
    """One message for one recipient. Times are seconds from the start of the story."""

    sent: float
    mailbox: str
    domain: str
    user: str
    sender_domain: str
    author: str
    mail_class: str
    number: int = 0
    refused: list[float] = field(default_factory=list)
    arrived: list[float] = field(default_factory=list)

    @property
    def sender(self):
        return f"m{self.number}@{self.sender_domain}"

    @property
    def recipient(self):
        return f"{self.mailbox}@{self.domain}"

    @property
    def is_urgent(self):
        return self.mail_class == "urgent"


@dataclass(eq=False)
class Receiver:
    round_trip: float
    all_mail: list[Mail]
    troubles: list = field(default_factory=list)
    connections: int = 0


class Conversation:
    """The server's end of one connection, and the client's transport."""

    def __init__(self, loop, receiver, host, source, client):
        self.loop, self.receiver, self.host, self.source, self.client = loop, receiver, host, source, client
        self.mail = None
        self.has_recipient = self.in_body = self.is_deaf = self.closed = False

    def open(self):
        greeting = self._answer("greeting", f"220 {self.host}")
        if greeting == NO_CONNECTION:
            return False
        self.receiver.connections += 1
        self.client.connection_made(self)
        self._say([greeting])
        return True

    def write(self, data):
        self._say(self._replies_to(data))

    def _replies_to(self, data):
        if self.in_body:
            self.in_body, data = False, data.partition(b"\r\n.\r\n")[2]
            reply = self._answer("end", "250 2.0.0 Queued")
            if reply.startswith("250"):
                self.mail.arrived.append(self.loop.time())
            yield reply
        for line in data.decode().splitlines():
            yield self._reply_to(line)

    def _reply_to(self, line):
        match line[:4]:
            case "EHLO":
                return f"250-{self.host}\r\n250 PIPELINING"
            case "MAIL":
                self.mail = self.receiver.all_mail[int(line[len("MAIL FROM:<m") : line.index("@")])]
                self.has_recipient, reply = False, self._answer("mail", "250 2.1.0 OK")
                self.mail = self.mail if reply.startswith("250") else None
                return reply
            case "RCPT" if self.mail:
                reply = self._answer("rcpt", "250 2.1.5 OK")
                self.has_recipient = reply.startswith("250")
                return reply
            case "DATA" if self.has_recipient:
                self.in_body = True
                return "354 Go on"
            case "RSET" | "QUIT":
                return "250 2.0.0 OK"
        return "503 5.5.1 Bad sequence of commands"

    def _answer(self, stage, usual):
        now = self.loop.time()
        for trouble in self.receiver.troubles:
            if words := trouble.answer(stage, self, now):
                if self.mail:
                    self.mail.refused.append(now)
                return words.format(mail=self.mail)
        return usual

    def _say(self, replies):
        text, hangs_up = "", False
        for reply in () if self.is_deaf else replies:
            text += "" if reply.startswith("(") else f"{reply}\r\n"
            if reply.startswith(("(", "421")):
                self.is_deaf, hangs_up = True, reply != SILENCE
                break
        self.loop.call_later(self.receiver.round_trip, self._arrive, text.encode(), hangs_up)

    def _arrive(self, data, hangs_up):
        if data and not self.closed:
            self.client.data_received(data)
        if hangs_up:
            self.abort()

    def abort(self):
        if not self.closed:
            self.closed = True
            self.receiver.connections -= 1
            self.loop.call_soon(self.client.connection_lost, None)

    close = abort

    def is_closing(self):
        return self.closed

    def get_extra_info(self, name, default=None):
        return default

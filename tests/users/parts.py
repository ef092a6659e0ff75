import re

import dkim

from tests.admin.api import MESSAGE, Api

KEY, OTHER_KEY = "k" * 44, "o" * 44


class Operator(Api):
    """The admin's side of the API, and the customers' side of the DNS."""

    def __init__(self, relay):
        super().__init__(relay.url, relay.token)
        self.relay, self.keys = relay, {}

    def put(self, path, **fields):
        reply = self.request("PUT", path, fields)
        assert reply.status == 200, reply.body
        return reply.json

    def delete(self, path):
        reply = self.request("DELETE", path)
        assert reply.status == 200, reply.body
        return reply.json

    def user(self, name, **settings):
        self.put(f"/v1/users/{name}", **settings)
        return Customer(self.url, self.post(f"/v1/users/{name}/tokens")["token"], f"app@{name}.test")

    def free_user(self, name, **settings):
        """One that needs no registered domain."""
        return self.user(name, sender_domains=[f"{name}.test"], **settings)

    def customer(self, name, **settings):
        """A user with the verified domain NAME.test."""
        customer = self.user(name, **settings)
        self.put(f"/v1/domains/{name}.test", user=name)
        assert self.publish(f"{name}.test")["verified"]
        return customer

    def publish(self, domain, *, verify=True):
        for record in self.get(f"/v1/domains/{domain}")["records"]:
            if record["purpose"] == "dkim":
                self.keys[record["name"]] = record["value"]
                self.set_text(record["name"], record["value"])
        return verify and self.post(f"/v1/domains/{domain}/verify")

    def set_text(self, name, value):
        self.relay.names.remove(name)
        self.relay.names.add(name, "TXT", " ".join(f'"{part}"' for part in re.findall(".{1,200}", value)))

    def signers(self, mail):
        """The record's name for each signature that verifies, in order."""
        names = re.findall(rb"d=([^;]+); s=([^;]+);", mail.raw)
        return [
            f"{selector.decode()}._domainkey.{domain.decode()}"
            for number, (domain, selector) in enumerate(names)
            if dkim.DKIM(mail.raw).verify(number, lambda name, **_: self.keys[name.decode()[:-1]].encode())
        ]

    def waiting(self, queue_id):
        row = self.get(f"/v1/messages/{queue_id}")["recipients"][0]
        return row["waits_for"], row["explanation"]


class Customer(Api):
    def __init__(self, url, token, sender):
        super().__init__(url, token)
        self.sender = sender

    def submit(self, to="ana@example.net", **fields):
        return super().submit(to, **{"from": self.sender} | fields)

    def status_of(self, count=1, headers=None, **fields):
        message = MESSAGE | {"from": self.sender, "to": recipients(count).split()} | fields
        return self.request("POST", "/v1/messages", message, headers).status


def recipients(count, name="u"):
    return " ".join(f"{name}{number}@example.net" for number in range(count))


def logged_in(relay, name, token):
    client = relay.smtp()
    client.login(name, token)
    return client

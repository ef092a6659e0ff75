"""The three levels, MTA-STS and DANE, for mail that goes by MX."""

import ssl
from contextlib import AsyncExitStack
from functools import partial

import pytest
import trustme
from aiohttp import web

from relay.delivery.protocol import ClientProtocol
from relay.delivery.tls.mta_sts import MtaSts
from relay.delivery.tls.sessions import ResumingContext
from relay.store.database import StoreError
from relay.store.store import Store
from relay.testing import Close, Drop
from tests.delivery.parts import serving, web_server
from tests.delivery.test_dane import record


@pytest.fixture
def relay_settings(pki):
    return {"mx": True, "delivery": {"ca_file": pki.ca_file}, "dns": {"trust_ad": True}}


def fate(relay, domain="one.test"):
    name = relay.send(f"ana@{domain}")
    relay.settle()
    [row] = relay.rows(name)
    return ("tls" if relay.mail[-1].tls else "plain") if row.finished else f"waits: {row.cause}"


@pytest.mark.parametrize("uvloop", [True, False])
@pytest.mark.parametrize(
    ("level", "fates"),
    [
        ("off", ["plain", "plain", "plain"]),
        ("opportunistic", ["plain", "tls", "tls"]),
        ("required", ["waits: tls", "tls", "tls"]),
        ("verified", ["waits: tls", "waits: tls", "tls"]),
    ],
)
def test_the_levels(start_relay, pki, uvloop, level, fates):
    relay = start_relay(uvloop=uvloop, destinations={"*": {"tls": level}})
    contexts = {
        "none.test": None,
        "wrong.test": pki.serving("x.test"),
        "right.test": pki.serving("mx.right.test"),
    }
    for domain, context in contexts.items():
        relay.add_mx(domain, tls=context)
    assert [fate(relay, domain) for domain in contexts] == fates


@pytest.mark.parametrize("uvloop", [True, False])
@pytest.mark.parametrize(
    "fault", ["454 4.7.0 No", Close("554 5.7.3 No"), "421 No", Drop, Close(), "late"], ids=repr
)
def test_failed_tls_falls_back_only_if_it_is_optional(start_relay, pki, uvloop, fault):
    relay = start_relay(uvloop=uvloop, destinations={"strict.test": {"tls": "required"}})
    mx = relay.add_mx("strict.test", "mx.test", tls=pki.serving("mx.test"))
    relay.add_mx("one.test", "mx.test")
    if fault == "late":  # Under TLS 1.3 a client learns that it was refused only after the handshake.
        mx.tls.verify_mode = ssl.CERT_REQUIRED
    else:
        mx.on("starttls", fault)
    assert [fate(relay, d) for d in ("strict.test", "one.test", "strict.test")] == [
        "waits: tls",
        "plain",
        "waits: ",
    ]


def test_replies_slipped_in_before_the_handshake_count_for_nothing(relay, pki):
    mx = relay.add_mx("one.test", tls=pki.serving("mx.one.test"))
    mx.on("starttls", b"220 Go on\r\n421 Forged\r\n550-Forged")
    assert fate(relay) == "tls"


def test_a_plain_connection_is_not_reused_for_a_domain_that_asks_for_more(start_relay):
    relay = start_relay(destinations={"strict.test": {"tls": "required"}})
    for domain in ("one.test", "strict.test"):
        relay.add_mx(domain, "mx.test")
    assert [fate(relay, d) for d in ("one.test", "strict.test", "one.test")] == [
        "plain",
        "waits: tls",
        "plain",
    ]


@pytest.fixture
def with_policy(start_relay, pki, monkeypatch):
    """one.test publishes a policy, and two.test, on the same hosts, does not."""
    relay, servers, page = start_relay(), AsyncExitStack(), {}

    async def answer(request):
        return web.Response(**page)

    port = relay.call(servers.enter_async_context, web_server(answer, pki.serving("mta-sts.one.test")))
    monkeypatch.setattr("relay.delivery.connector.MtaSts", partial(MtaSts, port=port))
    relay.reload()

    def publish(mx, mode="enforce"):
        page["text"] = f"version: STSv1\nmode: {mode}\nmx: {mx}\nmax_age: 604800\n"
        relay.names.add("_mta-sts.one.test", "TXT", '"v=STSv1; id=1"')
        relay.names.add("mta-sts.one.test", "A", "127.0.0.1")
        for domain in ("one.test", "two.test"):
            relay.add_mx(domain, "a.mx.test", "b.mx.test")
        return relay

    yield publish
    relay.call(servers.aclose)


def test_a_policy_holds_back_its_own_domain_only_until_the_certificate_is_right(with_policy, pki):
    relay = with_policy("*.mx.test")
    relay.sinks["a.mx.test"].tls = pki.serving("wrong.test")
    assert [fate(relay, d) for d in ("two.test", "one.test", "two.test")] == ["tls", "waits: tls", "tls"]
    relay.sinks["b.mx.test"].tls = pki.serving("b.mx.test")
    relay.advance("1m")
    assert relay.sinks["b.mx.test"].delivered == ["ana@one.test"]


def test_a_host_that_the_policy_leaves_out_is_not_used(with_policy, pki):
    relay = with_policy("b.mx.test")
    for name in ("a.mx.test", "b.mx.test"):
        relay.sinks[name].tls = pki.serving(name)
    assert [fate(relay, d) for d in ("one.test", "two.test", "one.test")] == ["tls"] * 3
    assert [row.host for row in relay.rows()] == ["b.mx.test", "a.mx.test", "b.mx.test"]


def test_a_policy_outlives_a_restart_and_its_record(with_policy):
    relay = with_policy("elsewhere.test")
    assert fate(relay) == "waits: tls"
    relay.names.remove("_mta-sts.one.test")
    relay.names.remove("mta-sts.one.test")
    relay.restart()
    relay.advance("10m")
    assert not relay.mail


def test_a_stored_policy_is_waited_for_while_the_store_is_away(with_policy, monkeypatch):
    relay = with_policy("elsewhere.test")
    assert fate(relay) == "waits: tls"
    relay.names.remove("_mta-sts.one.test")
    faults, note = [StoreError("the database is away")], Store.note

    async def flaky(store, kind, name):
        if kind == "policy" and faults:
            raise faults.pop()
        return await note(store, kind, name)

    monkeypatch.setattr(Store, "note", flaky)
    relay.restart()
    relay.advance("10m")
    assert (faults, relay.mail) == ([], [])


def test_a_policy_on_trial_holds_nothing_back(with_policy):
    assert fate(with_policy("elsewhere.test", "testing")) == "plain"


def with_tlsa(relay, issued, tlsa, host="mx.test"):
    """one.test and two.test are signed, and unsigned.test is not."""
    for domain in ("one.test", "two.test", "unsigned.test"):
        mx = relay.add_mx(domain, host)
    mx.tls, name = issued and serving(issued), f"_{mx.port}._tcp.{host}"
    relay.names.add(name, "TLSA", f"{tlsa.usage} {tlsa.selector} {tlsa.matching} {tlsa.data.hex()}")
    relay.names.signed |= {"one.test", "two.test", host, name}
    return name


@pytest.mark.parametrize("uvloop", [True, False])
@pytest.mark.parametrize(
    ("case", "fates"),
    [
        ("matches", ["tls", "tls"]),
        ("another key", ["tls", "waits: tls"]),
        ("no starttls", ["plain", "waits: tls"]),
        ("servfail", ["tls", "waits: dns"]),
        ("unusable", ["tls", "tls"]),
        ("unusable, no starttls", ["plain", "waits: tls"]),
    ],
)
def test_dane_binds_the_signed_domain_only(start_relay, uvloop, case, fates):
    relay, issued = start_relay(uvloop=uvloop), trustme.CA().issue_cert("any.test")
    pem = (trustme.CA().issue_cert("mx.test") if case == "another key" else issued).cert_chain_pems[0]
    name = with_tlsa(
        relay, None if "no starttls" in case else issued, record(1 if "unusable" in case else 3, pem)
    )
    if case == "servfail":
        relay.names.broken.add(name)
    assert [fate(relay, d) for d in ("unsigned.test", "one.test", "unsigned.test")] == [*fates, fates[0]]


def test_a_connection_proved_for_one_domain_is_not_used_for_another(relay):
    ca = trustme.CA()
    with_tlsa(relay, ca.issue_cert("one.test"), record(2, ca.cert_pem, selector=0, matching=0))
    assert [fate(relay, d) for d in ("one.test", "two.test", "one.test")] == ["tls", "waits: tls", "tls"]


def test_a_host_that_fails_dane_gives_way_to_the_next(relay, pki):
    with_tlsa(relay, pki.ca.issue_cert("mx.test"), record(3, pki.ca.cert_pem))
    relay.add_mx("one.test", "mx.test", "backup.test")
    assert fate(relay) == "plain"
    assert not relay.sinks["mx.test"].offers


def test_dane_outranks_a_policy(with_policy, pki):
    relay = with_policy("mx.test")
    with_tlsa(relay, pki.ca.issue_cert("mx.test"), record(3, pki.ca.cert_pem))
    assert fate(relay) == "waits: tls"


def _on_new_connections(relay, sink, count):
    fates = []
    for _ in range(count):
        fates.append(fate(relay))
        relay.call(sink.disconnect)
        relay.until(lambda: not sink.connections)
    return fates


@pytest.mark.parametrize("uvloop", [True, False])
@pytest.mark.parametrize("version", [ssl.TLSVersion.TLSv1_2, ssl.TLSVersion.TLSv1_3])
def test_a_regular_host_has_its_session_resumed(start_relay, pki, uvloop, version):
    relay = start_relay(uvloop=uvloop, destinations={"*": {"tls": "verified"}})
    context = pki.serving("mx.one.test")
    context.maximum_version = version
    assert _on_new_connections(relay, relay.add_mx("one.test", tls=context), 4) == ["tls"] * 4
    assert context.session_stats()["hits"] == 2


@pytest.mark.parametrize("level", ["opportunistic", "verified"])
def test_a_host_that_fails_to_resume_still_gets_its_mail_over_tls(start_relay, pki, level):
    relay = start_relay(destinations={"*": {"tls": level}})
    context, handshakes = pki.serving("mx.one.test"), []

    def fail_the_third(*_):
        handshakes.append(None)
        return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR if len(handshakes) == 3 else None

    context.sni_callback = fail_the_third
    assert _on_new_connections(relay, relay.add_mx("one.test", tls=context), 5) == ["tls"] * 5
    assert (len(handshakes), context.session_stats()["hits"]) == (
        6,
        1,
    )  # Only the third was offered a session.


def test_a_session_that_another_connection_keeps_meanwhile_causes_no_plain_text(relay, pki, monkeypatch):
    context, handshakes, kept = pki.serving("mx.one.test"), [], []
    sink = relay.add_mx("one.test", tls=context)
    keep, start_tls = ResumingContext.keep, ClientProtocol.start_tls
    monkeypatch.setattr(ResumingContext, "keep", lambda *given, **_: kept.append(given))

    def keep_after_starttls_is_begun(*given):
        if len(kept) == 1:
            keep(*kept[0], is_route=True)
            kept.append(None)
        return start_tls(*given)

    def fail_the_second(*_):
        handshakes.append(None)
        return ssl.ALERT_DESCRIPTION_INTERNAL_ERROR if len(handshakes) == 2 else None

    monkeypatch.setattr(ClientProtocol, "start_tls", keep_after_starttls_is_begun)
    context.sni_callback = fail_the_second
    assert _on_new_connections(relay, sink, 2) == ["tls"] * 2

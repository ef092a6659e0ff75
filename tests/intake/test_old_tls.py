import smtplib
import ssl

import pytest
import trustme

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning")
MODES = ["starttls", "implicit"]


@pytest.fixture(scope="module")
def certificate(pki, tmp_path_factory):
    path = tmp_path_factory.mktemp("rsa") / "relay.pem"
    pki.ca.issue_cert("127.0.0.1", key_type=trustme.KeyType.RSA).private_key_and_cert_chain_pem.write_to_path(
        path
    )
    return str(path)


def printer(pki, version=ssl.TLSVersion.TLSv1, ciphers="AES128-SHA"):
    context = pki.verifying()
    context.set_ciphers(f"{ciphers}:@SECLEVEL=0")
    context.minimum_version = context.maximum_version = version
    return context


def version_used(relay, mode, context):
    if mode == "implicit":
        client = smtplib.SMTP_SSL(relay.host, relay.port, "printer.test", context=context)
    else:
        (client := relay.smtp()).starttls(context=context)
    with client:
        client.sendmail("printer@example.com", "ana@example.net", "Subject: Scan\r\n\r\n")
        return client.sock.version()


def logged_cause(relay):
    (line,) = relay.until(lambda: relay.log("intake.tls_failed"))
    assert line["client"] == "127.0.0.1"
    return line["cause"]


@pytest.mark.parametrize("mode", MODES)
def test_legacy_tls_lets_old_clients_in_and_costs_new_ones_nothing(start_relay, pki, certificate, mode):
    relay = start_relay(listeners=[{"tls": mode, "certificate": certificate, "legacy_tls": True}])
    clients = [printer(pki), printer(pki, ssl.TLSVersion.TLSv1_1), pki.verifying()]
    assert [version_used(relay, mode, one) for one in clients] == ["TLSv1", "TLSv1.1", "TLSv1.3"]


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(
    ("client", "cause"),
    [
        (printer, "too old; legacy_tls"),
        (lambda pki: printer(pki, ssl.TLSVersion.TLSv1_2, "ECDHE-ECDSA-AES128-SHA"), "shares no cipher"),
        (lambda _: ssl.create_default_context(), "not trust the certificate"),
    ],
    ids=["version", "cipher", "trust"],
)
def test_a_failed_handshake_is_logged_with_its_cause(start_relay, pki, certificate, mode, client, cause):
    relay = start_relay(listeners=[{"tls": mode, "certificate": certificate}])
    with pytest.raises(OSError):
        version_used(relay, mode, client(pki))
    assert cause in logged_cause(relay)


def test_a_client_that_expects_implicit_tls_is_named(relay, pki):
    with pytest.raises(OSError):
        version_used(relay, "implicit", pki.verifying())
    assert "set it to STARTTLS" in logged_cause(relay)

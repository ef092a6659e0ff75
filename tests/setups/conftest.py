import pytest

from tests.setups.playing import ACCESS_TOKEN, SECRET, aimed_at_loopback, token_server


@pytest.fixture
def tokens():
    with token_server() as url_and_forms:
        yield url_and_forms


@pytest.fixture
def play(start_relay, tmp_path, pki, tokens):
    """Starts a relay on these settings. Each provider wants TLS, its login and a sender."""

    def play(text):
        raw = aimed_at_loopback(text, tmp_path, pki, tokens[0])
        relay = start_relay(mx=True, **raw)
        for route in (one for one in raw.get("routes", ()) if "hosts" in one):
            name = route["hosts"][0].partition(":")[0]
            provider = relay.sinks[name]
            provider.tls = pki.serving(name)
            provider.logins = {route["username"]: ACCESS_TOKEN if "oauth2" in route else SECRET}
            provider.on(
                "mail", lambda mail: None if mail.sender else "501 Invalid MAIL FROM address provided"
            )
        return relay

    return play

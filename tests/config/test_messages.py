"""Each mistake gets a message with the key's path and what to do."""

import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay.config.errors import SettingsError
from relay.config.load import build_settings, load_settings
from relay.config.reference import example_file
from tests.config.loading import FOLDER, complaint, loaded
from tests.config.test_generated import uncommented

ROUTE = '[[routes]]\nname = "a"\nhosts = ["a.test"]\n'
HOOK = '[[webhooks]]\nurl = "https://a.test/"\n'

MISTAKES = [
    (
        "[classes.default]\nlifetme = '1h'",
        "default.lifetme: there is no such setting; did you mean 'lifetime'?",
    ),
    ("[http]\nzzz = 1", "http.zzz: there is no such setting; the choices are address, token, metrics_token"),
    ("[limits]\ndata_dir = 'x'", "limits.data_dir: there is no such setting; move data_dir above the first"),
    ("[destinations.gmail.com]\nconnections = 1", 'needs quotes, as in [destinations."gmail.com"]'),
    ("[routes]\nhosts = ['a.test']", "routes: may be repeated, so it needs double brackets: [[routes]]"),
    ("[[http]]", "http: must be a table, written [http]"),
    (ROUTE + "[[routes.oauth2]]", "routes[0].oauth2: must be a table, written [routes.oauth2]"),
    ("[[routes]]\nname = 'a'", "routes[0].hosts: is required"),
    (ROUTE + "mx = true", "routes[0].hosts: cannot be used with mx = true"),
    ("[[routes]]\nmx = true\nimplicit_tls = false", "routes[0].implicit_tls: cannot be used with mx = true"),
    ("[[routes]]\nmx = true\nrate = '5/s'", "routes[0].rate: belongs in [destinations]"),
    ("[[sources]]\naddress = '::1'\nweight = 0", "sources[0].weight: must be at least 1"),
    ("[[sources]]\naddress = '::1'\nwarm_up = [0]", "sources[0].warm_up: expected true, false, or each"),
    ("[[sources]]\naddress = '::1'\nwarm_up = [9, 5]", "sources[0].warm_up: a step must not be smaller"),
    (
        "sources = [{address = '::1', warm_up = true}, {address = '::1'}]",
        "sources[0].address: is listed twice",
    ),
    ("[[routes]]\nhosts = []", "routes[0].hosts: needs at least one value"),
    ("[[routes]]\nhosts = ['smtp://a.test']", "routes[0].hosts: 'smtp://a.test' is not a host and port"),
    ("hostname = 'not a name'", "hostname: the domain is not a valid name"),
    ("hostname = 5", "hostname: expected text in quotes, not 5"),
    ("postmaster = 'Ops <ops@a.test>'", "postmaster: 'Ops <ops@a.test>' is not one plain address"),
    ("data_dir = ''", "data_dir: expected a path"),
    ('data_dir = "C:\\temp"', "data_dir: expected a path"),
    ("stop_timeout = 30", "stop_timeout: a duration needs a unit and quotes"),
    ("stop_timeout = '30 moments'", "stop_timeout: '30 moments' is not a duration"),
    ("[limits]\nmessage_size = '50M'", "limits.message_size: '50M' is not a size"),
    ("[limits]\nmessage_size = 0", "limits.message_size: must be more than zero"),
    ("[limits]\nidle = '0s'", "limits.idle: must be more than zero"),
    ("[limits]\nrecipients = '5'", "limits.recipients: expected a whole number, without quotes"),
    ("[limits]\nconnections = 0", "limits.connections: must be at least 1"),
    ("[delivery]\nport = 70000", "delivery.port: must be at most 65535"),
    ("[suppression]\nenabled = 'no'", "suppression.enabled: expected true or false, without quotes"),
    ("[classes.bulk]\nmax_share = '80%'", "classes.bulk.max_share: expected a number, without quotes"),
    ("[classes.bulk]\nmax_share = 0", "classes.bulk.max_share: must be more than 0"),
    ("[classes.bulk]\njitter = nan", "classes.bulk.jitter: must be at least 0"),
    ("[classes.bulk]\nretry = ['1m', '0s']", "classes.bulk.retry: must be more than zero"),
    ("[classes.Mine]", "classes.Mine: a name has lower-case letters"),
    ("[dns]\nservers = ['dns.test']", "dns.servers: 'dns.test' is not an IP address"),
    ("[[listeners]]\naddress = '2525'", "listeners[0].address: '2525' is not a host and port"),
    ("[[listeners]]\ntls = true", "listeners[0].tls: True is not one of 'off', 'starttls', 'implicit'"),
    ("[[listeners]]\ntls = 'starttls'", "listeners[0].certificate: is required with tls"),
    ("[[listeners]]\ncertificate = 'a.pem'", 'listeners[0].tls: must be "starttls" or "implicit"'),
    (
        "[[listeners]]\nclass = 'urgnt'",
        "listeners[0].class: there is no class 'urgnt'; did you mean 'urgent'?",
    ),
    ("[[listeners]]\ntrusted_networks = '10.0.0.0/8, ::1'", "'10.0.0.0/8, ::1' is not a network"),
    ("[users.a]", "users.a: needs a password_hash, a token or both"),
    ("[users.'a b']\ntoken = 't'", 'users."a b": a name has 1 to 128 characters and no spaces'),
    ("[users.a]\npassword_hash = 'x'", "users.a.password_hash: is not a hash; make one with"),
    ("[users.a]\ntoken = 't'\nclass = 'x'", "users.a.class: there is no class 'x'"),
    ("[users.a]\ntoken = 't'\nrate = '5 per hour'", "users.a.rate: '5 per hour' is not a rate"),
    ("[users.a]\ntoken = 't'\n[http]\ntoken = 't'", "users.a.token: is the same as http.token"),
    (
        "[users.a]\ntoken = 't'\nsender_domains = '*@a.test'",
        "sender_domains: '*@a.test' cannot match a domain",
    ),
    ("[http]\ntoken = ''", "http.token: expected text in quotes, not empty"),
    (
        "[http]\ntoken = 't'\ntoken_env = 'T'",
        "http.token_env: give only one of token, token_file and token_env",
    ),
    ("[http]\ntoken_env = '$TOKEN'", "http.token_env: expected the name of a variable without its $"),
    ("[[rules]]\nsubject = '*'", "rules[0].class: is required"),
    (
        "[[rules]]\nclass = 'bulk'\nheaders = {'List-Id:' = '*'}",
        "rules[0].headers: 'List-Id:' is not a header",
    ),
    ("[delivery]\nonly_to = ['a.test']", "delivery.only_to: 'a.test' cannot match an address"),
    ("[delivery]\nonly_to = ['@a.test']", "delivery.only_to: '@a.test' cannot match an address"),
    ("[delivery]\nonly_to = 'a@a.test,b@a.test'", "cannot match an address"),
    ("[destinations.'*.a.test']", 'destinations."*.a.test": must be "*", one domain, or like'),
    ("[destinations.'mx:']", 'destinations."mx:": must be'),
    ("[destinations.'a.test']\n[destinations.'A.test']", 'destinations."A.test": is listed twice'),
    ("[destinations.'a.test']\nbackoff = '0s'", 'destinations."a.test".backoff: must be more than zero'),
    (ROUTE + ROUTE, "routes[0].name: two routes are called 'a'"),
    (ROUTE + "username = 'u'", "routes[0]: a login needs a username, and either a password or"),
    (ROUTE + "password = 'p'", "routes[0]: a login needs a username"),
    (ROUTE + "recipient_domains = '.a.test'", "routes[0].recipient_domains: '.a.test' cannot match a domain"),
    (ROUTE + "classes = 'blk'", "routes[0].classes: there is no class 'blk'; did you mean 'bulk'?"),
    (ROUTE + "fallback = 'a'", "routes[0].fallback: must name another route"),
    (ROUTE + "fallback = 'b'", "routes[0].fallback: there is no route 'b'"),
    (ROUTE + "key = 'k.pem'", "routes[0].certificate: is required with a key"),
    (ROUTE + "sources = '192.0.2.1'", "routes[0].sources: 192.0.2.1 is not in [[sources]]"),
    (
        ROUTE + 'headers = {A = "b\\r\\nBcc: c"}',
        "routes[0].headers: 'A' needs a plain name and a value on one",
    ),
    ("[[webhooks]]\nurl = 'a.test/hook'", "webhooks[0].url: must be a URL that starts with https://"),
    (HOOK + HOOK, "webhooks[1].url: is listed twice"),
    (HOOK + "events = ['faild']", "webhooks[0].events: 'faild' is not one of 'accepted', "),
    (HOOK + "retry = ['0s']", "webhooks[0].retry: must be more than zero"),
    ("[store]\nlease = '10ms'", "store.lease: must be at least a second"),
    ("routes = [{hosts = 'a.test', remove_headers = '*'}]", "routes[0].remove_headers: would remove From"),
    ("routes = [{hosts = 'a.test', remove_headers = 'X-A:'}]", "'X-A:' is not a header's name"),
    ("listeners = [{legacy_tls = true}]", "for legacy_tls to apply"),
    ("[aliases]\nroot = 'a@a.test'", 'aliases.root: needs a domain; write "root@*" for any'),
    ("[aliases]\n'@a.test' = 'a@b.test'", 'write "*@a.test" for everyone at that domain'),
    ("[aliases]\n'root@*' = []", 'aliases."root@*": needs at least one address'),
    ("[aliases]\n'root@*' = 'ops'", "aliases.\"root@*\": 'ops' is not one plain address"),
    ("[aliases]\n'a@*' = 'x@a.test'\n'A@*' = 'y@a.test'", 'aliases."A@*": is listed twice'),
]


@pytest.mark.parametrize(("text", "expected"), MISTAKES, ids=[expected[:45] for _, expected in MISTAKES])
def test_a_mistake_is_named(text, expected):
    assert expected in complaint(text)


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (None, "cannot be read: No such file"),
        ('hostname = "a.test"'.encode("utf-16"), "is not UTF-8 text; save it again as UTF-8"),
        ("\nhostname = “a.test”".encode(), r"is not valid TOML: .*line 2.*LEFT DOUBLE QUOTATION MARK"),
        ('hostname =\u00a0"a.test"'.encode(), "is not valid TOML: .*NO-BREAK SPACE"),
        (b"```toml\n", "is not valid TOML: .*Remove the ``` lines"),
        (b"stop_timeout = 5s\n", "is not valid TOML: .*need straight quotes"),
        (b"[http]\n[http]\n", "is not valid TOML: .*only once"),
        (b"a = " + b"[" * 5000, "is not valid TOML"),
    ],
    ids=["missing", "utf-16", "curly quotes", "no-break space", "fence", "no quotes", "twice", "deep"],
)
def test_a_file_that_cannot_be_read_is_named(tmp_path, content, expected):
    if content:
        (tmp_path / "relay.toml").write_bytes(content)
    with pytest.raises(SettingsError, match=rf"relay\.toml: {expected}"):
        load_settings(tmp_path / "relay.toml", {})


@pytest.mark.parametrize("key", ["trusted_networks", "proxy_from"])
@pytest.mark.parametrize(
    "networks",
    [
        ["0.0.0.0/0"],
        ["::/0"],
        ["0.0.0.0/1", "128.0.0.0/1"],
        ["2000::/3"],
        ["192.168.1.0/2"],
        ["1.0.0.0/8", "2.0.0.0/8"],
    ],
)
def test_an_open_relay_is_refused(key, networks):
    assert f"listeners[0].{key}: covers much of the internet" in complaint(
        f"[[listeners]]\n{key} = {networks}"
    )


def test_every_private_network_at_once_is_no_open_relay():
    private = ["10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "127.0.0.0/8", "fc00::/7"]
    trusted = loaded(f"[[listeners]]\ntrusted_networks = {private}").listeners[0].trusted_networks
    assert "172.17.0.2" in trusted and "::ffff:10.0.0.1" in trusted and "192.0.2.1" not in trusted


def places(table):
    for key, value in enumerate(table) if isinstance(table, list) else table.items():
        yield table, key
        if isinstance(value, dict | list):
            yield from places(value)


ANY_VALUE = st.recursive(
    st.booleans() | st.integers() | st.floats() | st.text(max_size=8) | st.dates(),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=4), inner, max_size=2),
    max_leaves=3,
)
EVERYTHING = uncommented(example_file())


@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.integers(0, len(list(places(tomllib.loads(EVERYTHING)))) - 1), ANY_VALUE)
def test_any_value_in_any_place_loads_or_gets_one_printable_line(number, value):
    raw = tomllib.loads(EVERYTHING)
    table, key = list(places(raw))[number]
    table[key] = value
    try:
        build_settings(raw, FOLDER)
    except SettingsError as error:
        assert str(error).isprintable() and "`$" not in str(error)

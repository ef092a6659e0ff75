"""RELAY__TABLE__KEY."""

import pytest

from relay.app.folders import data_dir_of
from relay.config.sendmail import load_sendmail
from tests.config.loading import complaint, loaded


def test_each_kind_of_value_is_read_as_its_setting_needs():
    settings = loaded(
        RELAY__COPY_TO="all@a.test",
        RELAY__HTTP__TOKEN="1234",
        RELAY__HTTP__ADDRESS="off",
        RELAY__LIMITS__RECIPIENTS="7",
        RELAY__LIMITS__MESSAGE_SIZE="1000",
        RELAY__DELIVERY__PORT="26",
        RELAY__DELIVERY__MTA_STS="False",
        RELAY__DELIVERY__TIMEOUTS__CONNECT="3s",
        RELAY__DELIVERY__DOUBT="1m, 2m",
        RELAY__DELIVERY__ONLY_TO='["*@a.test", "b@b.test"]',
        RELAY__DNS__SERVERS="[::1]:53,127.0.0.1",
        RELAY__CLASSES__BULK__JITTER="0.5",
    )
    delivery = settings.delivery
    assert (settings.copy_to, settings.http.token.reveal(), settings.http.address.endpoint) == (
        "all@a.test",
        "1234",
        None,
    )
    assert (settings.limits.recipients, settings.limits.message_size, delivery.port) == (7, 1000, 26)
    assert (delivery.mta_sts, delivery.timeouts.connect, delivery.doubt) == (False, 3, (60, 120))
    assert delivery.only_to.written() == ["*@a.test", "b@b.test"]
    assert list(map(str, settings.dns.servers)) == ["[::1]:53", "127.0.0.1:53"]
    assert (settings.classes["bulk"].jitter, settings.classes["bulk"].priority) == (0.5, -10)


def test_variables_complete_and_extend_the_files_tables():
    settings = loaded(
        """
        routes = [{hosts = "a.test", username = "u", password_file = "old", feedback.provider = "ses"}]
        users.Web-App.token_env = "OLD"
        destinations."example.com".connections = 3
        """,
        RELAY__ROUTES__0__PASSWORD="new",
        RELAY__ROUTES__0__HEADERS__X_SITE="7",
        RELAY__ROUTES__0__FEEDBACK__SECRET_ENV="HOOK",
        RELAY__USERS__WEB_APP__TOKEN="one",
        RELAY__USERS__BILLING__TOKEN="two",
        RELAY__DESTINATIONS__EXAMPLE_COM__CONNECTIONS="4",
        RELAY__LISTENERS__1__ADDRESS="127.0.0.1:26",
        **{f"RELAY__ROUTES__{number}__HOSTS": f"h{number}.test" for number in range(11, 0, -1)},
    )
    first, *_, last = settings.routes
    assert (first.password.reveal(), first.feedback.secret.env, last.name) == ("new", "HOOK", "h11.test:25")
    assert {name: user.token.reveal() for name, user in settings.users.items()} == {
        "Web-App": "one",
        "billing": "two",
    }
    assert settings.destinations["example.com"].connections == 4 and first.headers == {"x-site": "7"}
    assert [str(one.address) for one in settings.listeners] == ["127.0.0.1:2525", "127.0.0.1:26"]


@pytest.mark.parametrize("whole", ['[{"hosts": ["a.test"]}]', '[{hosts = "a.test"}]'])
def test_a_whole_table_is_json_or_toml_and_a_key_in_it_still_wins(whole):
    (route,) = loaded(RELAY__ROUTES__0__NAME="ours", RELAY__ROUTES=whole).routes
    assert (route.name, str(route.hosts[0])) == ("ours", "a.test:25")


def test_a_long_name_outranks_a_short_one_and_an_empty_value_sets_only_a_list():
    settings = loaded(
        'postmaster = "p@a.test"',
        RELAY_LISTEN="0.0.0.0:1",
        RELAY__LISTENERS__0__ADDRESS="0.0.0.0:2",
        RELAY__LISTENERS__0__TRUSTED_NETWORKS="",
        RELAY__POSTMASTER="",
    )
    (listener,) = settings.listeners
    assert (listener.address.endpoint.port, bool(listener.trusted_networks), settings.postmaster) == (
        2,
        False,
        "p@a.test",
    )


@pytest.mark.parametrize("service", ["RELAY", "RELAY_HTTP", "RELAY__SMTP"])
def test_what_kubernetes_injects_for_a_service_changes_nothing(service):
    links = {
        "SERVICE_HOST": "10.0.0.1", "SERVICE_PORT": "25", "SERVICE_PORT_SMTP": "25", "PORT": "tcp://10.0.0.1:25",
        "PORT_25_TCP": "tcp://10.0.0.1:25", "PORT_25_TCP_PORT": "25", "PORT_25_TCP_ADDR": "10.0.0.1",
    }  # fmt: skip
    assert loaded(**{f"{service}_{name}": value for name, value in links.items()}) == loaded()


@pytest.mark.parametrize(
    ("variable", "value", "problem"),
    [
        ("RELAY__LOG__FORMT", "", "there is no such setting; did you mean 'format'?"),
        ("RELAY__DELIVERY_PORT", "25", "there is no such setting"),
        ("RELAY__", "x", "there is no such setting"),
        ("RELAY__LOG__FORMAT__X", "x", "there is no such setting; format has no key 'x'"),
        ("RELAY__LOG__FORMAT", "xml", "'xml' is not one of"),
        ("RELAY__LOG", "SECRET", "expected a table in JSON or inline TOML"),
        ("RELAY__LOG", '{"formt": "SECRET"}', "log.formt: there is no such setting"),
        ("RELAY__LIMITS__RECIPIENTS", "many", "expected a whole number"),
        ("RELAY__LIMITS__RECIPIENTS", "0", "must be at least 1"),
        ("RELAY__LIMITS__IDLE", "0s", "must be more than zero"),
        ("RELAY__DESTINATIONS__GMAIL_COM__CONNECTIONS", "2", "an underscore could be a dot or a hyphen"),
        ("RELAY__DNS__TRUST_AD", "maybe", "expected true or false"),
        ("RELAY__LISTENERS__ADDRESS", "a:1", "listeners is a list, so a number from 0 to 1 must follow it"),
        ("RELAY__ROUTES__1__HOSTS", "a.test", "routes is a list, so a number from 0 to 0 must follow it"),
        ("RELAY__LISTENERS__0__TRUSTED_NETWORKS", "0.0.0.0/0", "covers much of the internet"),
    ],
)
def test_a_mistake_names_its_variable(variable, value, problem):
    said = complaint(**{variable: value})
    assert said.startswith(f"{variable}: {problem}") and "SECRET" not in said


def test_commands_and_sendmail_find_a_relay_that_variables_set_up(tmp_path, monkeypatch):
    (tmp_path / "relay.toml").touch()
    variables = {
        "RELAY__DATA_DIR": "/queue",
        "RELAY__LISTENERS__0__ADDRESS": "0.0.0.0:26",
        "RELAY__TYPO": "x",
    }
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert str(data_dir_of(None)) == "/queue"
    assert str(load_sendmail(tmp_path / "relay.toml", variables).url) == "smtp://127.0.0.1:26"

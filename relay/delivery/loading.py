"""What delivery makes from the files and patterns that the settings name.

Making them is also the check of them, so a start, a reload and `check-config` always agree.
"""

from typing import NamedTuple

from relay.config.causes import classifier_of
from relay.config.errors import blamed_on
from relay.config.settings import Settings
from relay.core.mime.header_encoding import custom_field
from relay.core.replies.causes import Classifier
from relay.delivery.dkim import load_key
from relay.delivery.oauth import check_token_url
from relay.delivery.tls.contexts import TlsContexts


class Loaded(NamedTuple):
    contexts: TlsContexts
    classifier: Classifier


def load(settings: Settings) -> Loaded:
    """Raises SettingsError."""
    contexts = TlsContexts(settings.delivery.ca_file)
    if settings.delivery.ca_file:
        with blamed_on("delivery.ca_file"):
            contexts.client(True)
    for number, route in enumerate(settings.routes):
        with blamed_on(f"routes[{number}]"):
            if route.certificate:
                contexts.client(route.tls_level == "verified", route.certificate, route.key)
            if route.oauth2:
                check_token_url(route.oauth2.token_url)
            for name, text in route.headers.items():
                custom_field(name, text)
    return Loaded(contexts, classifier_of(settings))


def check_keys(settings: Settings) -> None:
    """Raises SettingsError. A relay starts all the same, and holds back only that domain's mail."""
    for number, key in enumerate(settings.dkim):
        with blamed_on(f"dkim[{number}].key"):
            load_key(key.key)

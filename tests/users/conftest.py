import functools
import itertools

import pytest

from relay.admin.operations import domains
from relay.delivery.dkim import generate_key
from tests.postgres import engine, postgres  # noqa: F401
from tests.users.parts import Operator


@functools.cache
def _key(number):
    return generate_key(bits=1024, as_der=True)


@pytest.fixture(autouse=True)
def quick_keys(monkeypatch):
    """Each test gets distinct keys, but they are small and are made only once."""
    numbers = itertools.count()
    monkeypatch.setattr(domains, "generate_key", lambda **_: _key(next(numbers)))


@pytest.fixture
def relay_settings():
    return {"listeners": [{"auth_without_tls": True}], "any_login": False}


@pytest.fixture
def admin(relay):
    return Operator(relay)

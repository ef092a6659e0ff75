import gc
import io
import ssl

import pytest
import trustme
from hypothesis import settings

from relay.log import log

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_collection_finish():
    """The modules and the tests stay to the end, so the collector need not look at them again and again."""
    gc.freeze()
    gc.set_threshold(20_000)


@pytest.fixture(autouse=True)
def _log_in_the_report():
    """The log's thread would otherwise write to the terminal whenever pytest pauses its capture."""
    log.configure(stream=(lines := io.StringIO()))
    yield
    log.configure(stream=lines)
    log.flush()
    print(lines.getvalue(), end="")


class Pki:
    """A certificate authority, and what it issues in the forms that settings, sinks and clients take."""

    def __init__(self, folder):
        self._folder, self.ca = folder, trustme.CA()
        self.ca_file = str(folder / "ca.pem")
        self.ca.cert_pem.write_to_path(self.ca_file)

    def file(self, name):
        path = str(self._folder / f"{name}.pem")
        self.ca.issue_cert(name).private_key_and_cert_chain_pem.write_to_path(path)
        return path

    def serving(self, *names):
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self.ca.issue_cert(*names).configure_cert(context)
        return context

    def verifying(self):
        return ssl.create_default_context(cafile=self.ca_file)


@pytest.fixture(scope="session")
def pki(tmp_path_factory):
    return Pki(tmp_path_factory.mktemp("pki"))

from tests.admin.conftest import api  # noqa: F401
from tests.events.conftest import queue  # noqa: F401
from tests.postgres import engine, postgres  # noqa: F401

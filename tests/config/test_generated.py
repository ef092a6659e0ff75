import re
import runpy

from relay.config.checks import leaves
from relay.config.environment import VARIABLES
from relay.config.reference import example_file
from tests.config.loading import ROOT, loaded


def uncommented(example):
    return re.sub(r"(?m)^# ", "", example)


def test_the_example_and_the_manuals_tables_are_current():
    for path, text in runpy.run_path(str(ROOT / "scripts/gen_config.py"))["generated"]().items():
        assert path.read_text("utf-8") == text, f"{path.name} is stale: run scripts/gen_config.py"


def test_the_example_as_it_stands_changes_nothing():
    assert loaded(example_file()) == loaded()


def test_the_example_loads_with_every_line_in_use():
    settings = loaded(uncommented(example_file()))
    unset = [where for where, value in leaves(settings) if value is None]
    assert all(
        re.match(r'routes\[1\]|routes\[0\]\.(oauth2|feedback)|destinations\."mx:', where) for where in unset
    )


def test_what_the_example_calls_a_default_is_one():
    plain_tables = [
        part for part in example_file().split("\n\n\n") if not re.search(r"# required|\[users|\[routes", part)
    ]
    defaults = re.sub(r"(?m)^.*# example$", "", "\n".join(plain_tables))
    assert loaded(uncommented(defaults)) == loaded()


def test_the_manual_names_every_variable():
    page = (ROOT / "docs/settings.md").read_text("utf-8")
    assert all(f"`{variable}`" in page for variable in VARIABLES)

from contextlib import closing

import pytest

from relay.config.aliases import watched_aliases
from relay.config.errors import SettingsError
from relay.config.load import build_settings
from relay.testing.captured_log import CapturedLog


@pytest.fixture
def log():
    with closing(CapturedLog()) as log:
        yield log


@pytest.fixture
def read(tmp_path, log):
    def read(text, **settings):
        (tmp_path / "aliases").write_bytes(text if isinstance(text, bytes) else text.encode())
        raw = {"hostname": "relay.test", "aliases_file": "aliases"} | settings
        return watched_aliases(build_settings(raw, tmp_path))

    return read


@pytest.mark.parametrize(
    "text",
    [
        "root: a@x.test, b@x.test",
        "ROOT :\ta@x.test b@x.test,\n",
        b"\xef\xbb\xbf# Caf\xe9\r\nroot: a@x.test,\r\n\tb@x.test\r\n",
        "root:\n  a@x.test\n# c@x.test,\n\n   # d@x.test,\n  b@x.test\n",
        "root: a@x.test, \\\nb@x.test\nother: c@x.test",
        "root: a@x.test, b@x.test  # Bo's \"own, at home\n",
        '"root": "a@x.test", "Bo, #1" <b@x.test>',
        "root: Ana Lee <a@x.test>, b@x.test (Bo, #1)",
        "root: a@x.test Bo <b@x.test>",
        'root: Staff, /dev/null, "/dev/null"\nstaff: a@x.test, bo, a@x.test\nbo: b@x.test',
        "root: \\ana, bo@localhost\nana: a@x.test\nbo: b@x.test",
        "root: a@x.test, b@x.test\nroot: c@x.test",
        "root@relay.test: a@x.test, b@x.test",
        "root:# Us\n a@x.test, b@x.test",
        "root: :include:list",
        'root: ":include: list", :include:inner',
    ],
)
def test_a_file_is_read_as_people_write_it(read, tmp_path, text):
    (tmp_path / "list").write_text(f"# The team\na@x.test,\n:include:{tmp_path}/inner\n")
    (tmp_path / "inner").write_text("b@x.test\r\n")
    assert read(text).current().expand("Root@Relay.test") == ("a@x.test", "b@x.test")


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ('a: b\nroot: "|/usr/bin/tee -a, x"', "aliases, line 2: the relay cannot deliver to a program"),
        ("root: a@x.test,\n# x\n\t|/bin/cat", "aliases, line 3: the relay cannot deliver to a program"),
        ("root: \\|/bin/cat", "aliases, line 1: the relay cannot deliver to a program"),
        ("root: /var/log/root", "aliases, line 1: the relay cannot deliver to a file"),
        ("root: :include:list", "list, line 2: the relay cannot deliver to a file"),
        ("\nroot: :include:absent", "aliases, line 2: cannot read"),
        ("root: :include:itself", "itself includes itself"),
        ("root a@x.test", "line 1: expected a name, a colon"),
        ("root:", "line 1: has no target"),
        ('root: "a@x.test', "line 1: '\"a@x.test' is not a name or an address"),
        ("root: a@@x.test", "line 1: 'a@@x.test' is not a name or an address"),
        ("a: b\nb: A@localhost", "line 1: is a loop: a@relay.test -> b@relay.test -> a@relay.test"),
    ],
)
def test_what_cannot_work_is_refused_by_line(read, tmp_path, text, said):
    (tmp_path / "list").write_text("a@x.test\n/tmp/x\n")
    (tmp_path / "itself").write_text(":include:itself")
    with pytest.raises(SettingsError) as refusal:
        read(text)
    assert said in str(refusal.value)


def test_a_bare_name_is_only_this_machines_and_outranks_a_pattern(read):
    table = {"root@*": "any@x.test", "ftp@relay.test": "exact@x.test"}
    aliases = read("root: a@x.test\nftp: b@x.test\ninfo: c@x.test\n*: d@x.test", aliases=table).current()
    for address, target in {
        "root@relay.test": "a@x.test",
        "root+cron@localhost": "a@x.test",
        "root@other.test": "any@x.test",
        "ftp@relay.test": "exact@x.test",
        "info@customer.test": "info@customer.test",
        "ana@relay.test": "ana@relay.test",
    }.items():
        assert aliases.expand(address) == (target,)
    assert aliases.expand("info@web1.test", was_bare=True) == ("c@x.test",)


def test_the_earliest_pattern_wins_however_the_patterns_end(read):
    patterns = ["a*@one.test", "ab?@*", "*@*.one.test", "*@one.test", "*b@*e.test", "*@?.test"]
    aliases = read("", aliases={one: f"{n}@to.example" for n, one in enumerate(patterns)}).current()
    for address, place in {
        "abc@ONE.test": 0,
        "abc@sub.one.test": 1,
        "b@sub.one.test": 2,
        "b@one.test": 3,
        "b@none.test": 4,
        "b@e.test": 4,
        "c@e.test": 5,
    }.items():
        assert aliases.expand(address) == (f"{place}@to.example",)
    assert aliases.expand("c@none.test") == ("c@none.test",)


def test_an_edit_holds_at_once_and_a_bad_one_is_passed_over(read, tmp_path, log):
    aliases = read("root: a@x.test")
    for name, text, target in [
        ("aliases", "root: :include:new", "a@x.test"),
        ("new", "b@x.test", "b@x.test"),
        ("new", "cy@x.test", "cy@x.test"),
        ("new", "|/bin/cat x", "cy@x.test"),
    ]:
        (tmp_path / name).write_text(text)
        assert aliases.current().expand("root@relay.test") == (target,)
    assert "new, line 1: the relay cannot deliver to a program" in log.entries()[-1]["error"]

import csv

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from relay.core.model import NEVER
from relay.core.suppression.csv_files import Entry, Problem, read_suppressions, write_suppressions
from relay.core.units import parse_time

NOW = parse_time("2027-01-01T00:00:00Z")
MARCH = parse_time("2027-03-01T00:00:00Z")
ANA, BO = "ana@example.net", "bo@example.org"


def read(text):
    return list(read_suppressions(text.encode(), NOW))


@pytest.mark.parametrize(
    "text",
    [
        f"{ANA}\n{BO}",
        f"{ANA}\r{BO}\r",
        f"\r\n  ANA@Example.NET \r\n,,\r\n\u200b{BO}\u00a0\r\n",
        f'Ana <{ANA}>\n"Berg, Bo" <{BO}>\n',
        f"'{ANA}';\nmailto:{BO};\n",
        f"Email\n{ANA}\nEmail\n{BO}\n",
        f"sep=;\nName;E-mail\nLee, Ana;{ANA}\nBo;{BO}\n",
        f"Email\t\t\nExported on Monday\t\t\n\nName\tReason\tEmail\nAna\t\t{ANA}\nBo\tManual\t{BO}\n",
        f'Email Address,Address,Referred by\n{ANA},"1 High St\nLeeds",{BO}\n{BO},,\n',
        f"Courriel;Expires\n{ANA};never\n{BO};N/A\n",
        f"email,until\n{ANA},9999-12-31\n{BO},-\n",
    ],
)
def test_ways_to_save_two_addresses(text):
    assert read(text) == [Entry(ANA), Entry(BO)]


@pytest.mark.parametrize(
    ("text", "entry"),
    [
        (f"EmailAddress,Reason,LastUpdateTime\n{ANA},COMPLAINT,2020-01-01", Entry(ANA, "complaint")),
        (
            f"status,reason,email,created\n5.1.1,550 Gone,{ANA},1600000000",
            Entry(ANA, "bad_mailbox", detail="550 Gone"),
        ),
        (
            f"address,code,error,created_at\n{ANA},550,Gone,01/02/2020",
            Entry(ANA, "bad_mailbox", detail="Gone"),
        ),
        (
            f"Email Address,Suppression Reason,Note\n{ANA},HardBounce,Old",
            Entry(ANA, "bad_mailbox", detail="HardBounce: Old"),
        ),
        (
            f"Sender domain;Expires;Reason;Address\nShop.example;1.3.2027;Soft bounces;{ANA}",
            Entry(ANA, "soft_bounces", MARCH, "shop.example"),
        ),
        (f"2027-03-01,bad_mailbox,{ANA},Gone", Entry(ANA, "bad_mailbox", MARCH, detail="Gone")),
        (f"{ANA},2020-03-01", Entry(ANA, detail="2020-03-01")),
    ],
)
def test_columns(text, entry):
    assert read(text) == [entry]


@pytest.mark.parametrize(
    ("row", "why"),
    [
        ("ana.example.net,,", "no domain"),
        ("ana*@example.net,,", "only wildcard"),
        ("*@*.example.net,,", "only wildcard"),
        ("j\ufffdrg@example.net,,", "was lost"),
        pytest.param("x" * 70_000, "longer than", id="long"),
        (",2027-03-01,", "no address"),
        ("ana lee@example.net,,", "before the @"),
        (f"{BO} <{ANA}>,,", "several addresses"),
        (f"{ANA},01/03/2027,", "day or the month first"),
        (f"{ANA},2026-03-01,", "expired at 2026-03-01"),
        (f"{ANA},,not a domain", "sender's domain"),
        (f"{ANA},,,surplus", "more cells than the header"),
        (f'"{ANA},,', "not a valid name"),
    ],
)
def test_an_unusable_line_is_reported_and_the_rest_is_read(row, why):
    problem, entry = read(f"address,expires,sender_domain\n\n{row}\n{BO},,\n")
    assert (problem.line, entry) == (3, Entry(BO))
    assert why in problem.text


@pytest.mark.parametrize("head", ["", "email\n"])
@pytest.mark.parametrize("row", ["ana.example.net", f"{ANA},cy@example.com", "ana@example,net"])
def test_a_plain_list_drops_and_guesses_nothing(head, row):
    problem, entry = read(f"{head}{row}\n{BO}\n")
    assert (problem.line, entry) == (2 if head else 1, Entry(BO))


def test_an_address_above_the_header_is_reported():
    problem, entry = read(f"Exported by,{ANA}\nemail,reason\n{BO},\n")
    assert (problem.line, entry) == (1, Entry(BO))


def test_lines_are_counted_through_cells_that_have_several():
    entry, problem = read(f'address,detail\n{ANA},"one\ntwo"\nnonsense,\n')
    assert (entry.detail, problem.line) == ("one two", 4)


POSTMARK = "EmailAddress,SuppressionReason,Origin\n{},"
SPARKPOST = "recipient,type,source,description\n{},"
MAILCHIMP = "Email Address,Address,UNSUB_TIME,UNSUB_REASON,CLEAN_TIME\n{},,"


@pytest.mark.parametrize(("text", "reason"), [
    ("{},BOUNCE", "bad_mailbox"),
    (POSTMARK + "SpamComplaint,Recipient", "complaint"),
    (POSTMARK + "ManualSuppression,Recipient", "unsubscribe"),
    (POSTMARK + "ManualSuppression,Customer", "manual"),
    (SPARKPOST + "transactional,Bounce Rule,550", "bad_mailbox"),
    (SPARKPOST + "non_transactional,Spam Complaint,", "complaint"),
    (SPARKPOST + "non_transactional,List Unsubscribe,", "unsubscribe"),
    (SPARKPOST + "non_transactional,Manually Added,", "unsubscribe"),
    (SPARKPOST + "transactional,Manually Added,", "manual"),
    (SPARKPOST + "non_transactional,Compliance,", "manual"),
    ("recipient,transactional,non_transactional\n{},false,true", "unsubscribe"),
    (MAILCHIMP + "2024-01-01,NORMAL,", "unsubscribe"),
    (MAILCHIMP + "2024-01-01,SPAM,", "complaint"),
    (MAILCHIMP + ",,2024-01-01", "bad_mailbox"),
    ("email,reason\n{},unsub", "unsubscribe"),
    ("email,status\n{},cleaned", "bad_mailbox"),
    ("ip,email,created\n192.0.2.1,{},1600000000", "complaint"),
    ("address,tags,created_at\n{},*,", "unsubscribe"),
    ("email,reason\n{},Asked by phone", "manual"),
])  # fmt: skip
def test_a_providers_reason_is_kept(text, reason):
    [entry] = read(text.format(ANA))
    assert (entry.address, entry.reason, entry.expires) == (ANA, reason, None)


@pytest.mark.parametrize(
    "row", [f"4.0.0,Timed out,{ANA},1", f"5.7.1,Blocked,{ANA},1", f",soft-bounce,{ANA},1"]
)
def test_a_providers_soft_bounce_or_block_ends(row):
    [entry] = read(f"status,reason,email,created\n{row}")
    assert (entry.reason, entry.expires) == ("soft_bounces", NOW + 7 * 86400)


@pytest.mark.parametrize("head", ["", "address,expires\n"])
@pytest.mark.parametrize(
    ("doubtful", "plain"),
    [("01/03/2027", "25/03/2027"), ("3/1/2027", "3/25/2026 9:00"), ("3.1.2027", "3.25.2027")],
)
def test_a_columns_plain_dates_settle_the_others(head, doubtful, plain):
    assert read(f"{head}{ANA},{doubtful}\n{BO},{plain}\n")[0] == Entry(ANA, expires=MARCH)


def test_dates_that_disagree_settle_nothing():
    first, *_ = read(f"address,expires\n{ANA},01/03/2027\n{BO},25/03/2027\n{BO},03/25/2027\n")
    assert "day or the month first" in first.text


def test_export():
    entries = [Entry(ANA, "complaint", MARCH, "shop.example", 'Said "no", twice'), Entry(BO, expires=NEVER)]
    assert list(write_suppressions(entries)) == [
        "address,reason,expires,sender_domain,detail,listed\r\n",
        f'{ANA},complaint,2027-03-01T00:00:00.000Z,shop.example,"Said ""no"", twice",\r\n',
        f"{BO},manual,,,,\r\n",
    ]


entries = st.builds(
    Entry,
    st.sampled_from(
        [ANA, "=a@example.net", "+1@example.net", "'a@example.net", '"a,b"@example.net', "root@box"]
    ),
    st.sampled_from(["manual", "bad_mailbox", "soft_bounces", "complaint"]),
    st.sampled_from([None, MARCH]),
    st.sampled_from(["", "shop.example"]),
    st.text("=+-@'\",; aé", max_size=8).map(str.strip),
)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(entries, max_size=4))
def test_an_export_has_no_formula_and_reads_back_the_same(listed):
    lines = list(write_suppressions(listed))
    assert read("".join(lines)) == listed
    for delimiter in ",;":
        cells = [cell for line in lines for cell in next(csv.reader([line], delimiter=delimiter))]
        assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in cells)


@settings(derandomize=True, deadline=None, max_examples=200)
@given(st.lists(st.sampled_from([*',;\t\n\r"\0<>@ \x1b', "email", "expires", ANA, "sep=", "9999-12-31"])))
def test_any_text_gives_entries_and_printable_problems(pieces):
    for row in read("".join(pieces)):
        assert row.text.isprintable() if isinstance(row, Problem) else "@" in row.address

"""The reader against a reference that takes the whole message, a line at a time."""

import itertools
import re

from hypothesis import given, settings
from hypothesis import strategies as st

from relay.core.mime.incoming import WireReader, content_of

PIECES = [b"\r\n", b"\r", b"\n", b".", b"..", b"a", b"\r\n.\r\n", b"x" * 499, b"\xff"]
MESSAGES = st.lists(st.sampled_from(PIECES), max_size=14).map(b"".join)


def lines_of_data(sent):
    """The lines that the client meant, and the bytes after the final dot."""
    data, _, rest = (b"\r\n" + sent).partition(b"\r\n.\r\n")
    lines = []
    for before, line in re.findall(rb"(\r\n|\r|\n)([^\r\n]*)", data):
        was_stuffed = (before == b"\r\n" and line != b".") or (before == b"\n" and line.startswith(b".."))
        lines.append(line.removeprefix(b".") if was_stuffed else line)
    return lines, rest


def lines_on_the_wire(wire):
    first, *lines, last = wire.split(b"\r\n")
    assert first == last == b"" and b"." not in lines
    assert not any(b"\r" in line or b"\n" in line for line in lines)
    return [line.removeprefix(b".") for line in lines]


def check(sent, cuts, *, stuffed):
    sent += b"\r\n.\r\nQUIT" * stuffed
    edges = [0, *sorted({cut % (len(sent) + 1) for cut in cuts}), len(sent)]
    reader, wire, unread = WireReader(stuffed=stuffed), b"", b""
    for start, end in itertools.pairwise(edges):
        if reader.rest is None:
            wire += reader.feed(sent[start:end])
        else:
            unread += sent[start:end]
    if stuffed:
        assert (lines_on_the_wire(wire), reader.rest + unread) == lines_of_data(sent)
    else:
        wire += reader.finish()
        assert lines_on_the_wire(wire) == sent.splitlines()
    assert reader.long_lines == (max(map(len, wire.split(b"\r\n"))) > 998)


@settings(max_examples=500)
@given(MESSAGES, st.lists(st.integers(0, 3000)), st.booleans())
def test_any_message_split_anywhere(sent, cuts, stuffed):
    check(sent, cuts, stuffed=stuffed)


@settings(max_examples=300)
@given(
    st.sampled_from([0, 1, 76, 995, 996, 997, 998, 999]),
    st.lists(st.tuples(st.integers(0, 40_000), st.sampled_from(PIECES), st.booleans()), max_size=2),
    MESSAGES,
    MESSAGES,
    st.lists(st.integers(0, 40_000), max_size=1),
    st.booleans(),
)
def test_a_flaw_is_found_in_or_beside_lines_of_one_length(width, flaws, before, after, cuts, stuffed):
    lines = (b"x" * width + b"\r\n") * (20_000 // (width + 2))
    for place, flaw, keeps_length in flaws:
        place %= len(lines)
        lines = lines[:place] + flaw + lines[place + len(flaw) * keeps_length :]
    check(before + lines + after, cuts, stuffed=stuffed)


def test_a_flaw_is_found_at_each_place_of_a_line_that_keeps_its_length():
    lines = b"xxxxxx\r\n" * 2100
    for start, offset, flaw in itertools.product((0, 8400, 16_784), range(16), (b"\r", b"\n", b"x", b".")):
        check(lines[: start + offset] + flaw + lines[start + offset + 1 :], [], stuffed=offset % 2 == 0)


def test_every_short_message_split_at_each_byte():
    for length in range(6):
        for letters in itertools.product(b"\r\n.a", repeat=length):
            for cuts in (range(20), *([cut] for cut in range(length + 5))):
                check(bytes(letters), cuts, stuffed=True)
                check(bytes(letters), cuts, stuffed=False)


FIELDS = st.lists(st.sampled_from([b"A: b\r\n", b".B :\r\n", b"C:\r\n c\r\n", b"From : d\r\n"]))


@given(FIELDS, st.sampled_from([b"", b"From app Fri\r\n"]), st.sampled_from([b"", b"A: b\r\n", b"\r\n"]))
def test_the_head_ends_at_the_empty_line(fields, mbox, body):
    content = content_of(mbox + b"".join(fields) + b"\r\n" + body)
    assert (content.head, content.body) == (b"".join(fields), body)

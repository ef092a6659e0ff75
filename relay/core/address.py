"""Envelope addresses, per RFC 5321 §4.1.2 and RFC 6531 §3.3.

An address is a plain string. A valid local part stays exactly as sent; an international domain becomes
its A-label. The null sender is the empty string.
"""

import ipaddress
import re
from functools import lru_cache
from typing import Final

import idna

_NON_ASCII: Final = "\u00a0-\u2027\u202a-\ud7ff\ue000-\U0010ffff"  # No controls, line breaks or surrogates.
_ATOM: Final = f"[A-Za-z0-9!#$%&'*+/=?^_`{{|}}~{_NON_ASCII}-]+"
_QUOTED: Final = rf'"(?:[ !#-\[\]-~{_NON_ASCII}]|\\[ -~])*"'
_LOCAL_PART: Final = re.compile(rf"{_ATOM}(?:\.{_ATOM})*|{_QUOTED}")
# Underscores are not legal in host names, but machines have them and their cron mail must get in.
_LABEL: Final = r"(?!-)[A-Za-z0-9_-]{1,63}(?<!-)"
_DOMAIN: Final = re.compile(rf"{_LABEL}(?:\.{_LABEL})*")
_SOURCE_ROUTE: Final = re.compile(r"@[^:<>]*:")
_USUAL_PATH: Final = re.compile(r'<([^">@][^">]*)>')
_ANY_QUOTED: Final = r'"(?:[^"\\]|\\.)*"'
_DISPLAY_NAME: Final = rf'(?:[^"<>]|{_ANY_QUOTED})*'
# A bracket after "=" belongs to a parameter, as in AUTH=<>.
_BRACKETED: Final = re.compile(rf'({_DISPLAY_NAME}(?<!=)<(?:[^">]|{_ANY_QUOTED})*>(?: *>)*)(?: +|$)')
_NAME_AND_ADDRESS: Final = re.compile(rf"({_DISPLAY_NAME})<(.*)>")
_FINAL_COMMENT: Final = re.compile(r" \([^()]*\)\Z")
_DOTTED_WORDS: Final = re.compile(rf"\.*{_ATOM}(?:\.+{_ATOM})*\.*")
_SPACED_WORDS: Final = re.compile(rf"(\.*{_ATOM}(?:[. ]+{_ATOM})*\.*) *(@[^@]+)")
_BADLY_QUOTED: Final = re.compile(r"(<.*>)(?: +|$)")  # So that it is refused as any other bad address is.

# RFC 5321 §4.5.3.1 asks for 64 and 254 at least; signed return paths are often longer than 64.
LONGEST_ADDRESS: Final = 320


class BadAddress(ValueError):
    """Its text says what is wrong, and never repeats the address."""


@lru_cache(maxsize=1024)
def parse_domain(text: str) -> str:
    """A domain in ASCII (IDNA 2008), or an address literal."""
    if not text.isascii():
        try:
            text = idna.encode(text, uts46=True).decode()
        except UnicodeError:
            raise BadAddress("the domain is not a valid international name") from None
    if len(text) <= 253 and _DOMAIN.fullmatch(text):
        return text
    if literal_address(text) is None:
        raise BadAddress("the domain is not a valid name")
    return text


def without_name(text: str) -> str:
    """What someone searches for, without what is pasted along with an address: `Name <…>` or `mailto:`."""
    return re.sub(r"(?i)\Amailto:", "", _unwrapped(text.strip()) if "@" in text else text.strip())


def with_a_labels(part: str) -> str:
    """Part of an address, or a pattern for one, with what can be labels of its domain in ASCII."""

    def a_label(label: re.Match[str]) -> str:
        try:
            return label[0] if label[0].isascii() else parse_domain(label[0])
        except BadAddress:
            return label[0]

    local, at, domain = part.rpartition("@")
    return local + at + re.sub(r"[^.*\n]+", a_label, domain)


def literal_address(domain: str) -> str | None:
    """The IP address in "[192.0.2.1]" or "[IPv6:2001:db8::1]"; None for anything else."""
    if not (domain.startswith("[") and domain.endswith("]")) or "%" in domain:
        return None
    try:
        if domain[1:6].lower() == "ipv6:":
            return str(ipaddress.IPv6Address(domain[6:-1]))
        return str(ipaddress.IPv4Address(domain[1:-1]))
    except ValueError:
        return None


def strict_address(text: str, default_domain: str | None = None) -> str:
    """Check a bare address. With `default_domain`, a lone local part such as "root" is completed."""
    _check_length(text)
    local, domain = _halves(text, default_domain)
    if not _LOCAL_PART.fullmatch(local):
        raise BadAddress("the part before the @ is not valid")
    return f"{local}@{parse_domain(domain)}"


def parse_address(text: str, default_domain: str | None = None) -> str:
    """Like `strict_address`, but it mends an address whose meaning is plain."""
    try:
        return strict_address(text, default_domain)
    except BadAddress:
        _check_length(text)
    local, domain = _halves(_unwrapped(text), default_domain)
    local = local.rstrip(" ")
    if not _LOCAL_PART.fullmatch(local) and _DOTTED_WORDS.fullmatch(local):
        local = f'"{local}"'  # Mailboxes such as ta..ro exist, and quotes make their names legal.
    return strict_address(f"{local}@{domain.lstrip(' ').removesuffix('.')}")


@lru_cache(maxsize=256)  # Senders repeat.
def envelope_address(text: str, default_domain: str) -> str:
    """Like `parse_address`, but it also quotes a local part that has spaces, as a scanner's name may."""
    try:
        return parse_address(text, default_domain)
    except BadAddress:
        _check_length(text)
        if not (spaced := _SPACED_WORDS.fullmatch(_unwrapped(text))):
            raise
    return parse_address(f'"{spaced[1]}"{spaced[2]}')


def _check_length(text: str) -> None:
    if len(text) > LONGEST_ADDRESS:
        raise BadAddress(f"the address is longer than {LONGEST_ADDRESS} characters")


def _halves(text: str, default_domain: str | None) -> tuple[str, str]:
    local, at, domain = text.rpartition("@")
    if at and not text.endswith('"'):
        return local, domain
    if default_domain is None:
        raise BadAddress("the address has no domain")
    return text, default_domain


def _unwrapped(text: str) -> str:
    """Without the spaces, brackets, display name or final comment around an address."""
    text = _FINAL_COMMENT.sub("", text.strip(" \t")).rstrip(" ")
    while found := _NAME_AND_ADDRESS.fullmatch(text):
        name, inside = found[1].strip(" "), found[2].strip(" \t")
        if "@" in name and not name.startswith('"') and name != inside:
            break  # This is a list, and taking only its last address would lose the others' mail.
        text = inside
    return text


def split_path(argument: str) -> tuple[str, str]:
    """Split what follows "FROM:" or "TO:" into the unchecked address and the parameters."""
    if (usual := _USUAL_PATH.fullmatch(argument)) and not usual[1].isspace():
        return usual[1], ""
    argument = argument.lstrip(" \t")
    found = _BRACKETED.match(argument) or _BADLY_QUOTED.match(argument)
    if not found:
        if argument.startswith("<"):
            raise BadAddress("the address is not enclosed in <>")
        address, _, parameters = argument.partition(" ")  # Printers and old scripts leave the brackets out.
        if not address:
            raise BadAddress("the address is missing")
        return address, parameters
    address = found[1][1:-1] if argument.startswith("<") else found[1]
    if address.startswith("@") and (route := _SOURCE_ROUTE.match(address)):
        address = address[route.end() :] or address  # RFC 5321 §4.1.1.3: ignore a source route.
    return address if address.strip("<> ") else "", argument[found.end() :]


def domain_of(address: str) -> str:
    """In lower case; empty for the null sender."""
    return address.rpartition("@")[2].lower()

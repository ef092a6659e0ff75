"""The DNS records that a registered domain should publish, and finding out which of them it has."""

import asyncio
from typing import Final, Literal, NamedTuple

from msgspec.structs import replace

from relay.config.settings import Settings
from relay.delivery.dkim import why_unverifiable
from relay.delivery.dns.resolver import DnsTrouble, Resolver
from relay.users.directory import with_parents
from relay.users.records import Domain

# Mail that a replaced key signed may lie in a forwarder's queue for days, and must still verify.
KEPT_PUBLISHED: Final = 7 * 86400.0
_NOT_THERE: Final = "There is no such record."


class DnsRecord(NamedTuple):
    name: str
    type: Literal["TXT", "CNAME"]
    value: str
    purpose: Literal["dkim", "spf", "dmarc", "return_path"]
    published: bool
    needed_until: float = 0.0  # For the record of a replaced key.


class Finding(NamedTuple):
    published: bool | None  # None if DNS gave no answer, which changes nothing.
    problem: str = ""


Findings = dict[tuple[str, str], Finding]  # By a record's name and value.


def records_of(domain: Domain, settings: Settings) -> list[DnsRecord]:
    name, found = domain.name, domain.published
    records = [
        DnsRecord(
            f"{key.selector}._domainkey.{name}", "TXT", key.record, "dkim", key.published,
            key.replaced and key.replaced + KEPT_PUBLISHED,
        )
        for key in domain.keys
    ]  # fmt: skip
    if domain.return_path and (target := settings.feedback.domain):
        # The alias gives the host both the MX and the SPF record of the feedback domain.
        records.append(
            DnsRecord(domain.return_path, "CNAME", str(target), "return_path", "return_path" in found)
        )
    records.append(DnsRecord(name, "TXT", f"v=spf1 {_spf_terms(settings)} ~all", "spf", "spf" in found))
    records.append(DnsRecord(f"_dmarc.{name}", "TXT", "v=DMARC1; p=none", "dmarc", "dmarc" in found))
    return records


def _spf_terms(settings: Settings) -> str:
    if settings.feedback.domain:  # Then the operator can change addresses without asking each customer.
        return f"include:{settings.feedback.domain}"
    terms = [f"ip{6 if ':' in source.address else 4}:{source.address}" for source in settings.sources]
    return " ".join(terms) or f"a:{settings.hostname}"


async def look_for(records: list[DnsRecord], resolver: Resolver) -> Findings:
    async def finding(record: DnsRecord) -> Finding:
        try:
            problem = await _problem_with(record, resolver)
        except DnsTrouble as error:
            return Finding(None, f"DNS failed: {error}.")
        return Finding(not problem, problem)

    found = await asyncio.gather(*map(finding, records))
    return {(record.name, record.value): one for record, one in zip(records, found, strict=True)}


async def _problem_with(record: DnsRecord, resolver: Resolver) -> str:
    if record.purpose == "dkim":
        return why_unverifiable(record.value, await resolver.texts(record.name))
    if record.purpose == "return_path":
        is_alias = record.value in await resolver.aliases(record.name)
        return "" if is_alias else f"It is not an alias of {record.value}."
    if record.purpose == "dmarc":  # Any policy will do, and a parent's covers its subdomains.
        for name in with_parents(record.name.removeprefix("_dmarc.")):
            texts = await resolver.texts(f"_dmarc.{name}") if "." in name else ()
            if any(text.replace(" ", "").startswith("v=DMARC1;") for text in texts):
                return ""
        return _NOT_THERE
    policies = [text.lower().split() for text in await resolver.texts(record.name)]
    policies = [[term.removeprefix("+") for term in terms] for terms in policies if terms[:1] == ["v=spf1"]]
    if len(policies) != 1:  # RFC 7208 §4.5
        return "There are several SPF records, so none counts." if policies else _NOT_THERE
    missing = [term for term in record.value.split()[1:-1] if term not in policies[0]]
    return f"Add {' '.join(missing)} to the record that is there." if missing else ""


def with_findings(domain: Domain, settings: Settings, findings: Findings, now: float) -> Domain:
    """A newly published key replaces the older ones, which are forgotten once no mail needs them."""
    records = records_of(domain, settings)
    found = [findings.get((record.name, record.value), Finding(None)).published for record in records]
    states = [
        record.published if state is None else state for record, state in zip(records, found, strict=True)
    ]
    keys, has_successor = [], False
    for key, published in reversed(list(zip(domain.keys, states, strict=False))):
        replaced = (key.replaced or now) if has_successor else 0.0
        if not replaced or ((published or key.published or key.replaced) and now < replaced + KEPT_PUBLISHED):
            keys.append(replace(key, published=published, replaced=replaced))
        has_successor |= published
    others = (
        one.purpose for one, state in zip(records, states, strict=True) if state and one.purpose != "dkim"
    )
    checked = replace(domain, keys=tuple(reversed(keys)), published=tuple(others))
    return domain if checked == domain else replace(checked, changed=now)

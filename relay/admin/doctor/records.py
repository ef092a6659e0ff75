"""The records by which receivers judge a sender: SPF, DKIM and DMARC."""

from collections.abc import Sequence

from relay.admin.doctor.finding import Check, Finding
from relay.admin.doctor.spf import BrokenRecord, Evaluation
from relay.config.settings import DkimKey
from relay.delivery.dkim import PrivateKey, dns_record, load_key, tags_of, why_unverifiable
from relay.delivery.dns.resolver import Resolver


async def spf(resolver: Resolver, domain: str, addresses: Sequence[str]) -> Finding:
    """`addresses` are those that receivers see; none if they are a provider's, or unknown."""
    check = Check("spf", domain)
    return await check.by_dns(_spf(check, resolver, addresses))


async def _spf(check: Check, resolver: Resolver, addresses: Sequence[str]) -> Finding:
    domain = check.subject
    evaluations = {address: Evaluation(resolver, address) for address in addresses or [""]}
    try:
        answers = {address: await evaluation.of(domain) for address, evaluation in evaluations.items()}
    except BrokenRecord as error:
        return check.fault(
            f"Receivers reject the record: {error}.",
            "Keep one TXT record that starts with v=spf1, with valid terms and at most 10 look-ups.",
        )
    if "none" in answers.values():
        if not addresses:
            return check.warning("There is no SPF record.", "Publish the one that your provider gives you.")
        return check.fault(
            "There is no SPF record.", f'Publish a TXT record at {domain}: "v=spf1 {_terms(addresses)} ~all"'
        )
    if not addresses:
        return check.ok("The record is valid. Whether it lists the hosts that send was not checked.")
    left_out = [address for address, answer in answers.items() if answer != "pass"]
    if not left_out:
        return check.ok(f"The record allows {', '.join(addresses)}.")
    fix = f"Add {_terms(left_out)} to the TXT record at {domain}, right after v=spf1."
    if all(evaluations[address].undecided for address in left_out):
        return check.warning(
            f"Only a macro, ptr or exists could allow {', '.join(left_out)}; those were not followed.", fix
        )
    return check.fault(f"The record does not allow {', '.join(left_out)}.", fix)


def _terms(addresses: Sequence[str]) -> str:
    return " ".join(f"ip{6 if ':' in address else 4}:{address}" for address in addresses)


async def dkim(resolver: Resolver, setting: DkimKey) -> Finding:
    check = Check("dkim", f"{setting.selector}._domainkey.{setting.domain}")
    try:
        key = load_key(setting.key)
    except ValueError as error:
        return check.fault(str(error), "Mend the key's file; its domain's mail waits until then.")
    return await check.by_dns(_dkim(check, resolver, key))


async def _dkim(check: Check, resolver: Resolver, key: PrivateKey) -> Finding:
    fix = f'Publish this as the only TXT record at {check.subject}: "{dns_record(key)}"'
    texts = await resolver.texts(check.subject)
    if fault := why_unverifiable(dns_record(key), texts):
        return check.fault(fault, fix)
    if any("y" in tags.get("t", "").split(":") for tags in map(tags_of, texts) if "p" in tags):
        return check.warning("The record has t=y, so receivers treat the mail as unsigned.", fix)
    return check.ok("The published key matches the file.")


def unsigned(domain: str) -> Finding:
    return Check("dkim", domain).warning(
        "No key signs its mail, and the large providers expect one.",
        "Make a key with `relay dkim-key`, and add it under [[dkim]].",
    )


async def dmarc(resolver: Resolver, domain: str) -> Finding:
    check = Check("dmarc", domain)
    return await check.by_dns(_dmarc(check, resolver))


async def _dmarc(check: Check, resolver: Resolver) -> Finding:
    labels = check.subject.split(".")
    for start in range(max(1, len(labels) - 1)):  # A parent's record covers its subdomains.
        name = ".".join(["_dmarc", *labels[start:]])
        records = [tags for tags in map(tags_of, await resolver.texts(name)) if _is_dmarc(tags)]
        if len(records) > 1:  # RFC 7489 §6.6.3
            return check.fault(f"{name} has {len(records)} records, so none counts.", "Keep only one.")
        if records:
            policy = records[0].get("p", "").lower()
            if policy not in ("none", "quarantine", "reject"):
                return check.fault(f"{name} has no valid policy.", "Set p=none, p=quarantine or p=reject.")
            return check.ok(f"{name} has p={policy}.")
    return check.warning(
        "There is no DMARC record, which the large providers require of bulk senders.",
        f'Publish a TXT record at _dmarc.{check.subject}: "v=DMARC1; p=none"',
    )


def _is_dmarc(tags: dict[str, str]) -> bool:
    return next(iter(tags.items())) == ("v", "DMARC1")

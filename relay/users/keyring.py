"""Which keys sign a message: those of the settings file, and those of registered domains."""

from collections.abc import Callable, Sequence
from typing import Final

from relay.caching import Recent
from relay.clock import Clock
from relay.config.settings import Settings
from relay.core.address import domain_of
from relay.core.mime.headers import from_domain
from relay.core.model import Message
from relay.delivery.dkim import KeyFile, Signer, UnusableKey, key_from_der
from relay.users.directory import Directory, with_parents
from relay.users.records import Domain, DomainKey
from relay.users.sealing import CannotOpen, Sealer

# A replaced key signs beside the new one for so long, since some name servers may not have the new one yet.
OVERLAP: Final = 3600.0
# A key that has signed takes 9 KB. One that must be loaded again signs half as fast.
_MOST_LOADED: Final = 1000


class Keyring:
    def __init__(self, settings: Callable[[], Settings], clock: Clock, directory: Directory) -> None:
        self._settings, self._clock, self._directory = settings, clock, directory
        self.reconfigured()

    def reconfigured(self) -> None:
        settings = self._settings()
        self.sealer = Sealer(settings.store.key)
        self.files = [KeyFile(setting) for setting in settings.dkim]
        self._signing_all = [file for file in self.files if file.setting.sign_all]
        self._files_by_domain: dict[str, list[KeyFile]] = {}
        for file in self.files:
            self._files_by_domain.setdefault(file.setting.domain, []).append(file)
        self._loaded = Recent[bytes, Signer](_MOST_LOADED)

    def source_for(self, author: str) -> Domain | Sequence[KeyFile]:
        """What has the domain's own keys, or else those of its nearest parent that has any."""
        for name in with_parents(author):
            if found := self._files_by_domain.get(name) or self._directory.domains.get(name):
                return found
        return ()

    def fault_of(self, domain: Domain) -> str:
        """Why none of its published keys can be used, if none can."""
        fault = ""
        for key in self._in_use(domain):
            try:
                if key.sealed in self._loaded or self.sealer.open(domain.name, key.sealed):
                    return ""
            except CannotOpen as error:
                fault = str(error)
        return fault

    def signers(self, message: Message, head: bytes, is_rewritten: bool) -> Sequence[Signer]:
        """Raises UnusableKey for mail that should be signed and cannot be. It is never sent unsigned."""
        if not (self.files or self._directory.domains) or (message.options.is_report and message.client):
            return ()  # Such a report was written by a stranger.
        author = from_domain(head)
        if not (is_rewritten or self._may_sign(message, author)):
            return ()
        source = self.source_for(author)
        signers = (
            self._signers_of(source) if isinstance(source, Domain) else [one.current() for one in source]
        )
        for file in self._signing_all:
            # Other domains' mail does not wait for a key that only adds a second signature.
            if (signer := file.if_usable()) and signer not in signers:
                signers.append(signer)
        return signers

    def _may_sign(self, message: Message, author: str) -> bool:
        """What a user was allowed to send is signed, even if the user has been changed or removed since."""
        if not message.user or message.options.author_checked or author == domain_of(message.sender):
            return True
        return self._directory.may_send_as(message.user, author)

    def _in_use(self, domain: Domain) -> list[DomainKey]:
        """The newest first. An old key carries on for as long as no newer one is published."""
        published = [key for key in reversed(domain.keys) if key.published]
        return published[:1] + [key for key in published[1:] if self._clock.now() < key.replaced + OVERLAP]

    def _signers_of(self, domain: Domain) -> list[Signer]:
        signers = []
        for key in self._in_use(domain):
            try:
                signers.append(self._loaded.get(key.sealed) or self._load(domain.name, key))
            except CannotOpen:
                continue
        if not signers:
            why = self.fault_of(domain) or "it is not published"
            raise UnusableKey(f"the DKIM key of {domain.name} cannot be used: {why}")
        return signers

    def _load(self, domain: str, key: DomainKey) -> Signer:
        private = key_from_der(self.sealer.open(domain, key.sealed))
        return self._loaded.put(key.sealed, Signer(domain, key.selector, private))

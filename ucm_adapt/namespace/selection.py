"""Takes a server into its shared namespace at the start, and into a private one when it must."""

from __future__ import annotations

import secrets
from typing import NamedTuple

from ucm_adapt.keys import Namespace
from ucm_adapt.log import logger
from ucm_adapt.namespace import format_1
from ucm_adapt.namespace.equivalence import Normalizer
from ucm_adapt.namespace.fields import Fields
from ucm_adapt.store import StoreConfig, mounts, names


class Selection(NamedTuple):
    """The namespaces that a server uses."""

    namespace: Namespace  # Format 2's, which the server reads and writes.
    format_1: bytes | None  # The id of the format-1 namespace that it also reads, if there is one.

    @property
    def id(self) -> bytes:
        return self.namespace.id


class NamespaceSelector:
    """Chooses a server's namespaces, and makes the choice known to the tools and the operator."""

    def __init__(self, store: StoreConfig, log_suffix: str | None) -> None:
        """`log_suffix` follows the id in the log line that names a namespace.

        A process that leaves that line to another process of the same server passes None.
        """
        self._store = store
        self._log_suffix = log_suffix

    def choose(
        self, fields: Fields, normalize: Normalizer, chunk_tokens: int, **notes: object
    ) -> Selection:
        """Returns the namespaces to share with other servers. The call can wait for storage.

        `fields` describe the launch, and `normalize` drops those that do not shape KV.
        `chunk_tokens` is the size of a whole chunk. `notes` go in the manifest, but not in the id.
        """
        own = Namespace.of_chunks({**normalize(fields), "chunk_tokens": chunk_tokens}, **notes)
        return Selection(own, format_1.find(self._store, fields, normalize, own.id))

    def publish(self, selection: Selection) -> None:
        """Writes the manifest that the tools read. The call can wait for storage."""
        manifest = selection.namespace.manifest
        mounts.write_manifest(self._store, selection.id, manifest, names.FORMAT_2)

    def announce(self, selection: Selection) -> None:
        """Tells the operator which namespaces the server uses from now on."""
        if self._log_suffix is None:
            return
        logger.info("namespace %s%s", selection.id.hex(), self._log_suffix)
        if selection.format_1 is not None:
            logger.info("also reading the format-1 blocks of %s", selection.format_1.hex())

    def go_private(self, secret: str | None = None) -> Selection:
        """Returns a namespace that no other server, and no later start, can arrive at.

        Processes that pass the same `secret` get the same namespace. The default is a random one.
        The namespace is not published. Its manifest would reveal the secret, and the engine is
        serving requests by now, so it must not wait for storage.
        """
        private = Namespace.of_chunks({"private": secret or secrets.token_hex(16)})
        selection = Selection(private, format_1=None)
        self.announce(selection)
        return selection

"""Takes a server into its shared namespace at the start, and into a private one when it must."""

from __future__ import annotations

import json
import secrets

from ucm_adapt.keys import Namespace
from ucm_adapt.log import logger
from ucm_adapt.namespace.equivalence import Normalizer, own_or_equivalent
from ucm_adapt.store import StoreConfig, mounts


def private_namespace(own: Namespace, secret: str | None = None) -> Namespace:
    """Returns a namespace like `own` that no other server, and no later start, can arrive at.

    Processes that pass the same `secret` get the same namespace. The default is a random secret.
    """
    notes = json.loads(own.manifest)
    fields = notes.pop("fields")
    return Namespace.of({**fields, "private": secret or secrets.token_hex(16)}, **notes)


class NamespaceSelector:
    """Chooses among a server's own namespace, an equivalent stored one, and private ones."""

    def __init__(self, store: StoreConfig, own: Namespace, log_suffix: str | None) -> None:
        """`own` is the namespace that the server's fields hash to.

        `log_suffix` follows the id in the log line that names a namespace. A process that leaves
        that line to another process of the same server passes None.
        """
        self.own = own
        self._store = store
        self._log_suffix = log_suffix

    def start(self, normalize: Normalizer) -> Namespace:
        """Chooses, publishes and announces the namespace, for a server with one deciding process.

        Ranks that have to agree on the choice take the three steps separately.
        """
        namespace = self.choose(normalize)
        self.publish(namespace)
        self.announce(namespace)
        return namespace

    def choose(self, normalize: Normalizer) -> Namespace:
        """Returns the namespace to share with other servers. The call can wait for storage."""
        return own_or_equivalent(self._store, self.own, normalize)

    def publish(self, namespace: Namespace) -> None:
        """Writes the manifest that tools and later starts read. The call can wait for storage."""
        mounts.write_manifest(self._store, namespace.id, namespace.manifest)

    def announce(self, namespace: Namespace) -> None:
        """Tells the operator which namespace the server uses from now on."""
        if self._log_suffix is not None:
            logger.info("namespace %s%s", namespace.id.hex(), self._log_suffix)

    def go_private(self, secret: str | None = None) -> Namespace:
        """Returns a new private namespace, for a server that must stop sharing blocks.

        The namespace is not published. Its manifest would reveal the secret, and the engine is
        serving requests by now, so it must not wait for storage.
        """
        namespace = private_namespace(self.own, secret)
        self.announce(namespace)
        return namespace

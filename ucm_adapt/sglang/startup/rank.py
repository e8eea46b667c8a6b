"""Opens a rank's store, and agrees on a namespace with the server's other ranks."""

from __future__ import annotations

import secrets
from array import array
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

from sglang.srt.mem_cache.utils import get_hash_str

from ucm_adapt.keys import Namespace
from ucm_adapt.log import logger
from ucm_adapt.namespace.selection import Format1Selector as NamespaceSelector
from ucm_adapt.sglang.namespace.equivalence import normalizer_for
from ucm_adapt.sglang.namespace.fields import rank_fields, server_fields
from ucm_adapt.sglang.reporting import Reporter
from ucm_adapt.sglang.runtime import pools, ranks
from ucm_adapt.sglang.runtime.launch import launch_of
from ucm_adapt.sglang.startup import support
from ucm_adapt.sglang.startup.launch_warnings import launch_warnings
from ucm_adapt.sglang.startup.model_support import require_length_independent_kv
from ucm_adapt.sglang.storage import settings
from ucm_adapt.sglang.storage.pages import KV, Pages, Pool
from ucm_adapt.store import Store

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig


class Rank:
    """Owns all that one rank has open: its store, and the thread that reports its metrics.

    The constructor is a collective call in three steps. Each rank checks the launch and opens its
    store, the first rank chooses the namespace, and each rank starts to serve. If a step fails on
    any rank, every rank closes what it has opened and raises.
    """

    pages: Pages
    reporter: Reporter
    weights: str  # the fingerprint of this rank's weights at the start
    secret: str  # a random text that this server's ranks share, and no other server knows

    def __init__(
        self, scheduler: Scheduler, controller: HiCacheController, config: HiCacheStorageConfig
    ) -> None:
        self._scheduler = scheduler
        self._controller = controller
        self._config = config
        self._is_first = ranks.is_first()
        self._private_moves = 0
        support.require_ranks_in_step(scheduler)
        with ExitStack() as undo:
            opened = ranks.gather(lambda: self._open_store(undo))
            _, self.secret = opened[0]
            fields = server_fields(
                scheduler,
                controller.page_size,
                config.tp_size,
                [fields_of_rank for fields_of_rank, _ in opened],
                self._settings.cache_namespace,
            )
            self._selector = self._namespace_selector(fields)
            shared, *_ = ranks.gather(self._choose_namespace)
            ranks.gather(lambda: self._start(undo, shared))
            undo.pop_all()

    def go_private(self) -> None:
        """Moves to a new private namespace, which every rank derives from the shared secret."""
        self._private_moves += 1
        private = self._selector.go_private(f"{self.secret} {self._private_moves}")
        self.pages.move_to(private.id)

    def close(self, timeout: float) -> None:
        """Closes every part even if one fails, since SGLang keeps running after such an error."""
        with ExitStack() as closing:
            if self._storage is not None:
                closing.callback(self._storage.close, 0)
            closing.callback(self.pages.close, timeout)
            closing.callback(self.reporter.close, timeout)

    def _open_store(self, undo: ExitStack) -> tuple[dict[str, Any], str]:
        """Returns this rank's namespace fields, and its proposal for the server's secret."""
        scheduler = self._scheduler
        controller = self._controller
        config = self._config
        self._settings = settings.read(config.extra_config)
        support.require_supported_launch(scheduler, controller, config, self._settings.store)
        if self._is_first:
            for warning in (*self._settings.warnings, *launch_warnings(controller, config)):
                logger.warning("%s", warning)
        # SGLang compiles its page hash function at the first call, so make that call now. On a
        # storage thread, compiling would hold up every lookup, a failure would end the thread, and
        # a flush in the meantime would end the server.
        get_hash_str(token_ids=array("q", [0]))
        hosts = pools.host_pools(controller)
        support.require_empty_cache(scheduler, hosts[KV])
        self._pools: dict[str, Pool] = {}
        for name, host in hosts.items():
            is_replicated = name == KV and support.is_replicated(config)
            shard = 0 if is_replicated else config.tp_rank
            self._pools[name] = pools.open_pool(name, host, shard)
        require_length_independent_kv(scheduler)
        fields = rank_fields(scheduler, hosts)
        self.weights = fields["weights"]
        self._store = Store(
            self._settings.store, ranks=ranks.on_this_host(scheduler), hybrid=len(hosts) > 1
        )
        undo.callback(self._store.close, 0)
        # A prefix repair asks what other servers would find, so it must skip the memory tier.
        self._storage = None
        if self._settings.store.has_memory_tier and self._settings.store.is_shared:
            self._storage = Store(self._settings.store.for_lookups())
            undo.callback(self._storage.close, 0)
        for pool in self._pools.values():
            self._store.prepare(pool.memory)
        return fields, secrets.token_hex(16)

    def _choose_namespace(self) -> Namespace:
        """Only the first rank's choice counts, since another host may see other manifests."""
        if not self._is_first:
            return self._selector.own
        normalize = normalizer_for(self._scheduler.tp_worker.model_runner.model)
        return self._selector.choose(normalize)

    def _start(self, undo: ExitStack, shared: Namespace) -> None:
        config = self._config
        stopping = self._controller.storage_stop_event.is_set
        self.pages = Pages(
            self._store, shared.id, self._pools, config.tp_rank, stopping, self._storage
        )
        launch = launch_of(self._scheduler)
        name = launch.served_model_name or self._scheduler.model_config.model_path
        gpu = self._scheduler.tp_worker.model_runner.gpu_id
        labels = (name, gpu) if launch.has_metrics else None
        self.reporter = Reporter(self.pages, self._settings, labels, traces=config.tp_rank == 0)
        undo.callback(self.reporter.close, 0)
        self._selector.announce(shared)
        if self._is_first:
            self._selector.publish(shared)

    def _namespace_selector(self, fields: dict[str, Any]) -> NamespaceSelector:
        store = self._settings.store
        own = Namespace.of(fields, first_written_for=self._scheduler.model_config.model_path)
        sizes = " + ".join(str(sum(pool.memory.part_sizes)) for pool in self._pools.values())
        log_suffix = (
            f": pages of {self._controller.page_size} tokens and {sizes} bytes, "
            f"in the pipeline {store.store_pipeline}"
        )
        return NamespaceSelector(store, own, log_suffix if self._is_first else None)

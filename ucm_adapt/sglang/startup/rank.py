"""Opens a rank's store, and agrees on a namespace with the server's other ranks."""

from __future__ import annotations

import secrets
from array import array
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, NamedTuple

from sglang.srt.mem_cache.utils import get_hash_str

from ucm_adapt.compat.activation import is_active
from ucm_adapt.log import logger
from ucm_adapt.namespace.selection import NamespaceSelector, Selection
from ucm_adapt.sglang.namespace.equivalence import normalizer_for
from ucm_adapt.sglang.namespace.fields import rank_fields, server_fields
from ucm_adapt.sglang.namespace.fingerprint import kv_scales
from ucm_adapt.sglang.reporting import Reporter
from ucm_adapt.sglang.runtime import pools, ranks
from ucm_adapt.sglang.runtime.launch import launch_of, resolved
from ucm_adapt.sglang.runtime.trees import chunking_of, forms_chunks
from ucm_adapt.sglang.shards import Place
from ucm_adapt.sglang.startup import support
from ucm_adapt.sglang.startup.launch_warnings import launch_warnings
from ucm_adapt.sglang.startup.model_support import require_length_independent_kv
from ucm_adapt.sglang.startup.rank_pools import RankPools
from ucm_adapt.sglang.storage import settings
from ucm_adapt.sglang.storage.chunks import Chunks
from ucm_adapt.sglang.storage.pages import KV, Pages
from ucm_adapt.sglang.storage.sources import Sources
from ucm_adapt.store import Store
from ucm_adapt.store.address import UNTAGGED

if TYPE_CHECKING:
    from sglang.srt.managers.cache_controller import HiCacheController
    from sglang.srt.managers.scheduler import Scheduler
    from sglang.srt.mem_cache.hicache_storage import HiCacheStorageConfig


class _Opened(NamedTuple):
    """What a rank tells the others once its store is open."""

    fields: dict[str, Any]  # its part of the namespace
    stage: int
    kv_scales: str
    secret: str  # its proposal for the server's secret


class Rank:
    """Owns all that one rank has open: its store, and the thread that reports its metrics.

    The constructor is a collective call in three steps. Each rank checks the launch and opens its
    store, each describes its pools while the first chooses the namespace, and each starts to serve.
    If a step fails on any rank, every rank closes what it has opened and raises.
    """

    place: Place
    sources: Sources
    pages: Pages  # the single pages of its own namespace
    reporter: Reporter
    weights: str  # the fingerprint of this rank's weights at the start
    secret: str  # a random text that this server's ranks share, and no other server knows

    def __init__(
        self, scheduler: Scheduler, controller: HiCacheController, config: HiCacheStorageConfig
    ) -> None:
        self._scheduler = scheduler
        self.controller = controller
        self._config = config
        self.place = ranks.place_of(config)
        self._is_first = ranks.is_first()
        self._private_moves = 0
        support.require_ranks_in_step(scheduler)
        with ExitStack() as undo:
            opened = ranks.gather(lambda: self._open_store(undo))
            self.secret = opened[0].secret
            fields = server_fields(
                scheduler,
                controller.page_size,
                self.place.tensor_ranks,
                [each.fields for each in opened],
                self._settings.cache_namespace,
            )
            scales = {each.kv_scales for each in opened if each.stage == self.place.stage}
            has_equal_scales = len(scales) == 1
            selection, *_ = ranks.gather(lambda: self._open_pools(fields, has_equal_scales))
            assert selection is not None
            ranks.gather(lambda: self._start(undo, selection))
            undo.pop_all()

    def add_pool(self, name: str, host: pools.HostPool) -> None:
        """Takes on a pool that SGLang has built after the backend, as it does a draft's."""
        pools.require_cacheable(name, host)
        self._pools.add(name, host)
        written = self._pools.chunks if forms_chunks(self.controller) else self._pools.pages
        self._store.prepare(written[name].memory)

    def go_private(self) -> None:
        """Moves to a new private namespace, which every rank derives from the shared secret."""
        self._private_moves += 1
        private = self._selector.go_private(f"{self.secret} {self._private_moves}")
        self.sources.move_to(private.id)

    def close(self, timeout: float) -> None:
        """Closes every part even if one fails, since SGLang keeps running after such an error."""
        with ExitStack() as closing:
            if self._storage is not None:
                closing.callback(self._storage.close, 0)
            closing.callback(self.pages.close, timeout)
            closing.callback(self.reporter.close, timeout)

    def _open_store(self, undo: ExitStack) -> _Opened:
        scheduler = self._scheduler
        controller = self.controller
        config = self._config
        self._settings = settings.read(without_hicaches_keys(config.extra_config))
        support.require_supported_launch(scheduler, controller, config, self._settings.store)
        if self._is_first:
            warnings = launch_warnings(controller, config, self._settings)
            for warning in (*self._settings.warnings, *warnings):
                logger.warning("%s", warning)
        # SGLang compiles its page hash function at the first call, so make that call now. On a
        # storage thread, compiling would hold up every lookup, a failure would end the thread, and
        # a flush in the meantime would end the server.
        get_hash_str(token_ids=array("q", [0]))
        self._hosts = hosts = pools.host_pools(controller)
        support.require_empty_cache(scheduler, hosts[KV])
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
        model = scheduler.tp_worker.model_runner.model
        return _Opened(fields, self.place.stage, kv_scales(model), secrets.token_hex(16))

    def _open_pools(self, fields: dict[str, Any], has_equal_scales: bool) -> Selection | None:
        """Only the first rank chooses the namespaces, since other hosts may see other manifests."""
        scheduler, store = self._scheduler, self._settings.store
        page_size: int = self.controller.page_size
        # Without the patches every object is one page, which makes that the namespace's chunk.
        chunk_tokens = self._settings.chunk_tokens if is_active("sglang") else page_size
        self._chunking = chunking_of(page_size, chunk_tokens)
        self._pools = RankPools(
            scheduler,
            self._config,
            self._hosts,
            self._chunking.chunk_pages,
            has_equal_scales=has_equal_scales,
            is_shared=store.is_shared,
        )
        written = self._pools.chunks if forms_chunks(self.controller) else self._pools.pages
        for pool in written.values():
            self._store.prepare(pool.memory)
        sizes = " + ".join(str(sum(pool.memory.part_sizes)) for pool in written.values())
        log_suffix = (
            f": pages of {page_size} tokens and {sizes} bytes, chunks of "
            f"{self._chunking.chunk_tokens} tokens, in the pipeline {store.store_pipeline}"
        )
        self._selector = NamespaceSelector(store, log_suffix if self._is_first else None)
        if not self._is_first:
            return None
        return self._selector.choose(
            fields,
            normalizer_for(scheduler.tp_worker.model_runner.model),
            self._chunking.chunk_tokens,
            first_written_for=scheduler.model_config.model_path,
        )

    def _start(self, undo: ExitStack, selection: Selection) -> None:
        rank, described = self.place.rank, self._pools
        self._store.resume_policy(selection.id, selection.format_1)
        stopping = self.controller.storage_stop_event.is_set
        self.pages = Pages(
            self._store,
            selection.id,
            described.pages,
            rank,
            stopping,
            self._storage,
            UNTAGGED,
        )
        chunks = Chunks(self.pages.transfers, selection.id, described.chunks, self._chunking)
        format_1 = None
        if selection.format_1 is not None:
            format_1 = self.pages.beside(selection.format_1, described.format_1, owner=None)
        self.sources = Sources(chunks, self.pages, format_1)
        launch = launch_of(self._scheduler)
        name = launch.served_model_name or self._scheduler.model_config.model_path
        gpu = self._scheduler.tp_worker.model_runner.gpu_id
        labels = (name, gpu) if launch.has_metrics else None
        self.reporter = Reporter(self.pages, self._settings, labels, traces=rank == 0)
        undo.callback(self.reporter.close, 0)
        self._selector.announce(selection)
        if self._is_first:
            self._selector.publish(selection)


def without_hicaches_keys(extra_config: dict[str, Any]) -> dict[str, Any]:
    """SGLang removes its own keys, except in a decode server's offload, which loads nothing."""
    if not resolved().offloads_decoded_pages:
        return extra_config
    return {key: value for key, value in extra_config.items() if key not in settings.HICACHE_KEYS}

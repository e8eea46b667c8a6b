"""Works out the id that a launch's namespace has, without starting a server."""

from ucm_adapt.namespace.selection import NamespaceSelector
from ucm_adapt.store import StoreConfig
from ucm_adapt.vllm.namespace.equivalence import normalize
from ucm_adapt.vllm.namespace.fields import server_fields


def namespace_id(config, block_tokens, ranks):
    """The id in format 2, for ranks with these fields."""
    selector = NamespaceSelector(StoreConfig((), store_pipeline="Cache"), log_suffix=None)
    return selector.choose(server_fields(config, block_tokens, ranks, ""), normalize, 256).id

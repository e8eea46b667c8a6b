"""Identifies the model that a worker runs: its part of the namespace, and whether that holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

import torch

from ucm_adapt.call_stack import enclosing
from ucm_adapt.errors import UnsupportedError
from ucm_adapt.model.fingerprint import log_fingerprint_sources
from ucm_adapt.model.loading import record_of
from ucm_adapt.vllm.namespace import derived
from ucm_adapt.vllm.startup import support
from ucm_adapt.vllm.startup.speculation import is_autoregressive, lookahead
from ucm_adapt.vllm.transfer import layout
from ucm_adapt.vllm.worker import lora, weights
from ucm_adapt.vllm.worker.experts import InitialExperts

if TYPE_CHECKING:
    from vllm.config import ModelConfig, SpeculativeConfig, VllmConfig
    from vllm.distributed.eplb.eplb_state import EplbState
    from vllm.lora.request import LoRARequest
    from vllm.v1.worker.gpu_worker import Worker


def calling_worker() -> Worker:
    """Returns the vLLM worker on the call stack. vLLM gives a connector no other way to a model."""
    from vllm.v1.worker.worker_base import WorkerBase

    if (worker := enclosing(WorkerBase)) is None:
        raise UnsupportedError("cannot fingerprint the weights: no vLLM worker is calling")
    return worker


class ModelIdentity:
    """This rank's namespace fields as they were at start-up, and the digests of its weights."""

    def __init__(
        self,
        config: VllmConfig,
        worker: Worker,
        groups: Sequence[Mapping[str, object]],
        layouts: Sequence[layout.LayerLayout],
    ) -> None:
        """Fingerprints the weights. Every rank must call this, since it can run collectives.

        `groups` has each cache group's layers by name, and `layouts` the layouts of their tensors.
        """
        self._config = config
        self._worker = worker
        model = worker.get_model()
        support.require_fixed_scales(model, config.model_config)
        # There is one fingerprint for the model, and a second if this rank has a draft model.
        self._initial_fingerprints = self._latest_fingerprints = self._fingerprint_models()
        log_fingerprint_sources(model)
        self._experts = self._initial_experts()

        own, *draft = self._initial_fingerprints
        self.fields: dict[str, Any] = {
            "weights": self._gather_from_expert_ranks(own),
            "attention_backends": self._attention_backends(),
            "kv_layout": layout.describe(layouts),
            **derived.in_worker(model, config.model_config),
        }
        if draft:
            self.fields["draft_weights"] = self._describe_draft(draft[0])
        if len(groups) > 1:
            self.fields["cache_groups"] = [list(group) for group in groups]

    @property
    def lookahead(self) -> int:
        """How many later tokens a token's KV on this rank can depend on. Only a draft's can."""
        return lookahead(self._config.speculative_config) if "draft_weights" in self.fields else 0

    def recheck_weights(self) -> bool:
        """Fingerprints the weights again, and returns whether they changed since the last time."""
        if self._experts is not None and self._experts.have_only_moved(self._models()):
            fingerprints = self._initial_fingerprints
        else:
            fingerprints = self._fingerprint_models()
        have_changed = fingerprints != self._latest_fingerprints
        self._latest_fingerprints = fingerprints
        return have_changed

    def lora_digest(self, request: LoRARequest) -> bytes:
        """Returns the digest of a LoRA adapter's weights, or b"" if they cannot be read."""
        return lora.current_digest(self._worker.model_runner.lora_manager, request)

    def _models(self) -> list[torch.nn.Module]:
        """Returns the model, and then its draft if this rank has one."""
        models = [self._worker.get_model()]
        if self._config.speculative_config is not None:
            models.append(self._worker.get_draft_model())
        return [model for model in models if model is not None]

    def _fingerprint_models(self) -> list[str]:
        speculation: SpeculativeConfig | None = self._config.speculative_config
        configs = [self._config.model_config, speculation and speculation.draft_model_config]
        pairs = zip(self._models(), configs, strict=False)
        return [weights.fingerprint(model, config=config) for model, config in pairs]

    def _describe_draft(self, fingerprint: str) -> list[str | None]:
        """A draft that projects its KV from the target's states is known by its checkpoint.

        A prefill server with `prefill_context_kv_only` frees the rest of such a draft's weights,
        and must still share a namespace with its decode servers.
        """
        speculation: SpeculativeConfig = self._config.speculative_config
        if is_autoregressive(speculation):
            return [fingerprint]
        record = record_of(self._worker.get_draft_model())
        checkpoint = record.checkpoint_digest() if record else None
        config: ModelConfig = speculation.draft_model_config
        identity = checkpoint.hex() if checkpoint else fingerprint
        return [identity, config.quantization, speculation.kv_cache_dtype]

    def _initial_experts(self) -> InitialExperts | None:
        """Returns None unless vLLM's load balancer (EPLB) can move this rank's experts."""
        if not self._config.parallel_config.enable_eplb:
            return None
        balancer: EplbState | None = self._worker.model_runner.eplb_state
        if balancer is None:  # This pipeline stage has no experts.
            return None
        return InitialExperts(balancer, self._models())

    def _gather_from_expert_ranks(self, own: str) -> list[str]:
        """Returns the fingerprints of all the data-parallel ranks on which this rank's KV depends.

        Those ranks divide a mixture-of-experts model's experts among them, so each needs all the
        others. With a dense model, each has a whole copy, and only its own fingerprint counts.
        """
        from vllm.distributed.parallel_state import get_dp_group

        parallel = self._config.parallel_config
        if parallel.data_parallel_size == 1 or not parallel.is_moe_model:
            return [own]
        by_rank = [own] * parallel.data_parallel_size
        torch.distributed.all_gather_object(by_rank, own, group=get_dp_group().cpu_group)
        return by_rank

    def _attention_backends(self) -> list[str]:
        """Names the backends, since two can order the channels differently in the same shape."""
        from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase

        names = set()
        for layer in self._config.compilation_config.static_forward_context.values():
            if isinstance(layer, AttentionLayerBase):
                names.add(layer.get_attn_backend().get_name())
        return sorted(names)

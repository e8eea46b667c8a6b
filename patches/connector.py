"""Lets upstream UCM's launch line find our connector, and reports what vLLM's API does not.

The patches come in six sets: finding the connector, refusing a launch early, the handshakes of a
`MultiConnector`, changes of weights, media items and drafts, and resets and sleep.
"""

from __future__ import annotations

from collections.abc import Awaitable
from typing import TYPE_CHECKING

from ucm_adapt.compat.matrix import flag
from ucm_adapt.compat.patch import Call, patch
from ucm_adapt.config import read_mapping
from ucm_adapt.errors import ConfigError
from ucm_adapt.vllm import events
from ucm_adapt.vllm.scheduler.media import bidirectional, elsewhere
from ucm_adapt.vllm.startup import other_connectors
from ucm_adapt.vllm.startup.connector_names import UPSTREAM_MODULE, is_ours, our_extra_configs

if TYPE_CHECKING:
    import torch
    from PIL.Image import Image
    from vllm.config import ModelConfig, VllmConfig
    from vllm.config.kv_transfer import KVTransferConfig
    from vllm.distributed.kv_transfer.kv_connector.v1.multi_connector import MultiConnector
    from vllm.entrypoints.scale_out.token_in_token_out.protocol import GenerateRequest
    from vllm.lora.lora_model import LoRAModel
    from vllm.lora.worker_manager import WorkerLoRAManager
    from vllm.model_executor.layers.attention.attention import Attention
    from vllm.multimodal.media.base import MediaWithBytes
    from vllm.multimodal.media.image import ImageMediaIO
    from vllm.multimodal.parse import VideoProcessorItems
    from vllm.multimodal.processing.inputs import ProcessorInputs
    from vllm.v1.core.kv_cache_manager import KVCacheManager
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.kv_cache_interface import KVCacheLayerConfig
    from vllm.v1.request import Request

# Added to a media item's hash if it comes from a name, such as a client's `uuid`. A request with
# such an item bypasses the cache.
_NAMED = "-named"
_WHITE = (255, 255, 255)
# The RPCs of vLLM's own that leave the weights alone. A readiness probe keeps calling the first.
_READ_ONLY_CALLS = (
    "has_incomplete_weight_update",
    "compute_weight_checksums",
    "flush_aux_output",
    "get_model_inspection",
    "synchronize_device",
)


@patch("vllm.distributed.kv_transfer.kv_connector.factory:KVConnectorFactory.get_connector_class")
def find_by_name(wrapped: Call[type], kv_transfer_config: KVTransferConfig) -> type:
    """Resolve the name `UCMConnector`, which vLLM does not know and upstream's module would.

    vLLM first asks while it parses its arguments, so a typo in the settings stops the start
    here, before any weights load.
    """
    name, path = kv_transfer_config.kv_connector, kv_transfer_config.kv_connector_module_path
    if is_ours(name, path):
        from ucm_adapt.vllm.connector import UCMConnector

        read_mapping(kv_transfer_config.kv_connector_extra_config)
        return UCMConnector
    if path and path.startswith("ucm.integration."):
        raise ConfigError(
            f"ucm-adapt has no {name} in {path}; it provides UCMConnector in {UPSTREAM_MODULE}"
        )
    return wrapped()


@patch(
    "vllm.distributed.kv_transfer.kv_connector.factory:"
    "KVConnectorFactory.get_connector_class_by_name"
)
def find_for_stats(wrapped: Call[type], connector_name: str) -> type:
    """Resolve that name also where a MultiConnector looks up the class of a child's stats.

    vllm-ascend registers our name for a wrapper that imports upstream's module.
    """
    if not is_ours(connector_name, None):
        return wrapped()
    from ucm_adapt.vllm.connector import UCMConnector

    return UCMConnector


@patch("vllm.config.vllm:VllmConfig._post_init_kv_transfer_config")
def refuse_replacement(wrapped: Call[None], self: VllmConfig) -> None:
    """Stop a start in which `--kv-offloading-size` puts vLLM's own connector in our place."""
    other_connectors.require_no_replacement(self)
    return wrapped()


@patch("vllm.engine.arg_utils:EngineArgs.create_engine_config")
def refuse_flags_early(wrapped: Call[VllmConfig]) -> VllmConfig:
    """Refuse a launch as soon as its flags are settled.

    vLLM builds a connector after the weights, and on a GPU after compilation and graph capture.
    """
    config = wrapped()
    if our_extra_configs(config.kv_transfer_config):
        from ucm_adapt.vllm.startup import preflight

        preflight.require_sound_launch(config)
    return config


@patch("vllm.model_executor.model_loader.base_loader:initialize_model")
def refuse_before_weights(wrapped: Call[object], vllm_config: VllmConfig) -> object:
    """Refuse a launch for what only a worker can see: its host, and the layers it has built."""
    model = wrapped()
    if our_extra_configs(vllm_config.kv_transfer_config):
        from ucm_adapt.vllm.startup import preflight

        preflight.require_sound_worker()
    return model


@patch("vllm.model_executor.model_loader.base_loader:initialize_model")
def watch_loading(
    wrapped: Call[torch.nn.Module], vllm_config: VllmConfig, model_config: ModelConfig | None
) -> torch.nn.Module:
    """Sample the weights as they are read, since some kernels later keep them out of our reach."""
    if not our_extra_configs(vllm_config.kv_transfer_config):
        return wrapped()
    from ucm_adapt.model import loading
    from ucm_adapt.vllm.startup import support

    model = loading.watch(wrapped)
    support.require_fixed_scales(model, model_config or vllm_config.model_config)
    return model


@patch(
    "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:"
    "MultiConnector.get_handshake_metadata"
)
def gather_child_handshakes(wrapped: Call[object], self: MultiConnector) -> object:
    """Send every child's handshake. vLLM sends only the first, so we or NIXL would get none."""
    from ucm_adapt.vllm.connector import UCMConnector
    from ucm_adapt.vllm.metadata import ChildHandshakes

    if not any(isinstance(child, UCMConnector) for child in self._connectors):
        return wrapped()
    return ChildHandshakes([child.get_handshake_metadata() for child in self._connectors])


@patch(
    "vllm.distributed.kv_transfer.kv_connector.v1.multi_connector:"
    "MultiConnector.set_xfer_handshake_metadata_pp_aware"
)
def deliver_child_handshakes(
    wrapped: Call[None], self: MultiConnector, metadata: dict[tuple[int, int], object]
) -> None:
    """Give each child its own workers' handshakes. vLLM gives all children the same ones."""
    from ucm_adapt.vllm.metadata import ChildHandshakes

    ranks = {rank: m for rank, m in metadata.items() if isinstance(m, ChildHandshakes)}
    if not ranks:
        return wrapped()
    for index, child in enumerate(self._connectors):
        own = {rank: m.children[index] for rank, m in ranks.items()}
        if None not in own.values():
            child.set_xfer_handshake_metadata_pp_aware(own)
    return None


@patch("vllm.v1.worker.gpu_worker:Worker.reload_weights")
def notice_weight_reload(wrapped: Call[None]) -> None:
    """Leave the namespace when the weights are replaced, of which vLLM tells no connector.

    The namespace stands for the weights found at start-up. If we stayed, old KV would hit under the
    new weights, and new KV would be served to every server that still has the old ones.
    """
    events.weights_replaced()
    return wrapped()


@patch("vllm.v1.worker.gpu_worker:Worker.update_weights")
def notice_weight_update(wrapped: Call[None]) -> None:
    """Leave the namespace at a live update, which can be too small to change the fingerprint."""
    events.weights_replaced()
    return wrapped()


@patch("vllm.v1.engine.core:EngineCore.collective_rpc")
def recheck_weights_after_rpc(wrapped: Call[object], method: object) -> object:
    """Have the workers fingerprint their weights again after a call that may have changed them.

    Worker extensions, `apply_model` and `reset_weights` all change weights by this route.
    """
    if method not in _READ_ONLY_CALLS:
        events.weights_may_have_changed()
    return wrapped()


@patch("vllm.lora.lora_model:LoRAModel.from_lora_tensors")
def hash_adapter_checkpoint(
    wrapped: Call[LoRAModel], tensors: dict[str, torch.Tensor]
) -> LoRAModel:
    """Hash a LoRA adapter's tensors under their own names and types, which vLLM does not keep."""
    adapter = wrapped()
    if events.has_worker():
        from ucm_adapt.vllm.worker import lora

        lora.record_checkpoint(adapter, tensors)
    return adapter


@patch("vllm.lora.worker_manager:WorkerLoRAManager._load_adapter")
def hash_adapter(wrapped: Call[LoRAModel], self: WorkerLoRAManager) -> LoRAModel:
    """Hash each LoRA adapter as it is read, since its name can come to mean other weights."""
    if not events.has_worker():  # a worker side registers before vLLM reads any adapter
        return wrapped()
    from ucm_adapt.vllm.worker import lora

    adapter = wrapped()
    events.lora_loaded(adapter.id, lora.record(self, adapter))
    return adapter


@patch("vllm.multimodal.processing.inputs:ProcessorInputs.get_mm_hashes")
def mark_named_media(
    wrapped: Call[dict[str, list[str]]], self: ProcessorInputs
) -> dict[str, list[str]]:
    """Mark the hash of each media item that vLLM knows by a name, and not by its content.

    The name is a client's `uuid`, or the request's number. On another server, or after a restart,
    the same name can mean another item, so no stored block may depend on it.
    """
    hashes = wrapped()
    for modality, names in (self.mm_uuid_items or {}).items():
        for index, name in enumerate(names if modality in hashes else ()):
            if name is not None:
                hashes[modality][index] += _NAMED
    return hashes


@patch("vllm.multimodal.hasher:MultiModalHasher.hash_kwargs")
def mark_rehashed_media(wrapped: Call[str], kwargs: dict[str, object]) -> str:
    """Carry that mark over when a model, such as DeepSeek-VL2, hashes an image's hash again."""
    is_named = any(isinstance(each, str) and each.endswith(_NAMED) for each in kwargs.values())
    return wrapped() + _NAMED * is_named


@patch("vllm.entrypoints.scale_out.token_in_token_out.serving:ServingTokens.serve_tokens")
async def mark_prepared_media(wrapped: Call[Awaitable[object]], request: GenerateRequest) -> object:
    """Mark a request whose client sends a media item's tensors, with any hash that it likes."""
    if request.features is not None:
        elsewhere.mark_prepared_elsewhere(request.sampling_params)
    return await wrapped()


@patch("vllm.multimodal.media.image:ImageMediaIO.load_bytes")
def hash_background(wrapped: Call[MediaWithBytes], self: ImageMediaIO) -> MediaWithBytes:
    """Have an image's hash cover the colour that a request puts behind its transparent parts.

    vLLM hashes only the file's bytes. It has no other use for them, so we can append the colour.
    """
    from vllm.multimodal.media.image import ImageMediaIO

    image = wrapped()
    if self.rgba_background_color != _WHITE:
        # `ucm-adapt check` matches this variable's name with the parameter's. As a keyword, it
        # would vanish into the constructor's `**kwargs` if vLLM renamed the parameter.
        image_mode = "RGBA"
        with_alpha: MediaWithBytes = ImageMediaIO(image_mode).load_bytes(image.original_bytes)
        pixels: Image = with_alpha.media
        least_alpha, _ = pixels.getchannel("A").getextrema()
        if least_alpha < 255:  # an opaque image looks the same on any colour, and keeps its hash
            image.original_bytes += repr(self.rgba_background_color).encode()
    return image


@patch("vllm.multimodal.parse:VideoProcessorItems.get_item_for_hash")
def hash_video_frames(wrapped: Call[object], self: VideoProcessorItems, index: int) -> object:
    """Have a video's hash cover its frames, where it lacks the options that they were decoded with.

    vLLM hashes the file's bytes. Newer releases add the request's options for video, but not those
    for images, with which they decode a video that is sent as a list of frames.
    """
    from vllm.multimodal.media.base import MediaWithBytes

    item = wrapped()
    if not (isinstance(item, tuple) and isinstance(item[0], MediaWithBytes)):
        return item  # vLLM was given the frames, and hashes those.
    is_frame_list = item[1].get("video_backend") == "jpeg_sequence"
    if flag("vllm", "hashes_media_io_kwargs") and not is_frame_list:
        return item
    return item, self.get(index)


@patch("vllm.v1.core.sched.scheduler:Scheduler._try_schedule_encoder_inputs")
def keep_media_whole(
    wrapped: Call[object],
    self: Scheduler,
    request: Request,
    num_computed_tokens: int,
    num_new_tokens: int,
) -> object:
    """After a hit that ends inside an image or a video, compute the rest of it in one step.

    vLLM keeps an item whole only in a step that starts before it. If the item's tokens attend both
    ways, a hit on a busy server would therefore change the answer.
    """
    if bidirectional.must_wait_after_hit(self, request, num_computed_tokens, num_new_tokens):
        return wrapped(num_new_tokens=0)
    return wrapped()


@patch("vllm.model_executor.layers.attention.attention:Attention.get_kv_cache_config")
def keep_draft_windows(
    wrapped: Call[KVCacheLayerConfig | None], self: Attention, vllm_config: VllmConfig
) -> KVCacheLayerConfig | None:
    """Give a DFlash or DSpark draft's sliding-window layers blocks for every token of a step.

    vLLM gives them blocks only for the window at the step's end. A hit ends before that, so its own
    window would never be there to save.
    """
    from vllm.v1.core.single_type_kv_cache_manager import (
        DFlashSlidingWindowManager,
        SlidingWindowManager,
    )

    layer = wrapped()
    if (
        layer is not None
        and layer.manager_config.manager_cls is DFlashSlidingWindowManager
        and our_extra_configs(vllm_config.kv_transfer_config)
    ):
        return SlidingWindowManager.layer_config(layer.spec, sliding_window=self.sliding_window)
    return layer


@patch("vllm.v1.core.kv_cache_manager:KVCacheManager.reset_prefix_cache")
def reset_past_saves(wrapped: Call[bool], self: KVCacheManager) -> bool:
    """Let the prefix cache be reset while saves pin blocks. vLLM would refuse, or fail to sleep."""
    return events.reset_block_pool(self, wrapped)


@patch("vllm.v1.core.sched.scheduler:Scheduler.reset_prefix_cache")
def reset_past_loads(
    wrapped: Call[bool], self: Scheduler, reset_running_requests: bool, reset_connector: bool
) -> bool:
    """Have a forced reset, as in a pause or a sleep, restart the requests that wait for a load.

    vLLM preempts only the running requests, and then raises because blocks are still in use, which
    in a pause can end the engine. This is also the only place where we can see that a reset has
    dropped the blocks that vLLM offloaded to host memory.
    """
    return events.reset_scheduler(
        self, wrapped, preempts=reset_running_requests, drops_offloaded=reset_connector
    )


@patch("vllm.v1.worker.gpu_worker:Worker.sleep")
def drain_before_sleep(wrapped: Call[None]) -> None:
    """Stop our copies before the KV cache is unmapped, of which vLLM tells no connector."""
    events.going_to_sleep()
    return wrapped()

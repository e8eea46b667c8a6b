"""Keys a request's images, audio and video, or says why it has to bypass the cache.

Start with `items.py`.
"""

from ucm_adapt.vllm.scheduler.media.elsewhere import bypass_reason

__all__ = ["bypass_reason"]

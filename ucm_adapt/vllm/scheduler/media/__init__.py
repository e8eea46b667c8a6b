"""Keys a request's images, audio and video, or says why it has to bypass the cache.

Start with `items.py`.
"""

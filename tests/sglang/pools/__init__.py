"""Models with more pools than that of attention KV, on the real server."""

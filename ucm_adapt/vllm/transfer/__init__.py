"""Carries out each step's loads and saves on one worker. It imports no engine.

Start with `transfers`, which takes the scheduler's `Plan` and hands its parts to `loads`, `saves`
and `prefetches`. Those call the store through `shards`, and record their results in `reporting`.
`layout` is used once, at start-up, to find a block's bytes in the engine's tensors.
"""

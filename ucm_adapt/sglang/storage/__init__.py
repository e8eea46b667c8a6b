"""The part of the SGLang adapter that imports neither SGLang nor torch.

`settings` reads our settings out of HiCache's extra configuration, and `pages` looks pages up,
loads them and saves them. Both can be used and tested without the engine.
"""

"""The part of the SGLang adapter that imports neither SGLang nor torch.

    prefetch, backup    one of HiCache's operations: which pages it finds, loads or saves, and where
    windows             the objects of a sliding window, and the hits that they allow
    sources             all the places that a rank's pages can be in
    chunks              pages that are stored in chunks, under the hashes of a request's tokens
    pages               pages that are stored one by one, under SGLang's own hashes
    chunking            where a sequence's chunks and tails begin and end
    transfers           the calls to the store, which wait for it and count in the metrics
    settings            our settings, out of HiCache's extra configuration

Each of these imports only those below it, and all can be used and tested without the engine.
"""

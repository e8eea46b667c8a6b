"""Decides what to look up, load and save. It imports no engine, so it is tested without one.

Start with `planner.py`. `Planner` hears what vLLM does with each request, and passes that on to
the one class that owns each part of the request's state:

    Lookups (lookups.py)    how much of the prompt is stored
    Loads (loads.py)        which blocks the workers fill, and who waits for whom
    Saves (saves.py)        which chunks are pinned, saved and unpinned

The other modules serve those:

    Types       groups, chains, inputs, options, pool, request_state
    Lookups     prefix_lookup, format_1_lookup, tiers, memory_index, prefetches, handoff,
                state_boundary, lora_keys
    Loads       load_choices, rates/, layerwise_guard, quarantine
    Saves       save_schedule, save_prefixes, chunk_ends, save_pins, saved_windows, prefix_repair
"""

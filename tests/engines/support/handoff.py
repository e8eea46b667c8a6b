"""Steps that the tests of a handoff from a producer to a consumer share."""

FOR_EVER = 600_000  # A handoff_timeout_ms that no test reaches.


def prefill_unwritten(producer, tokens):
    """Prefills while every write hangs, and returns the kv_transfer_params for the consumer."""
    for rank in producer.ranks:
        rank.faults.inject("write", hang=True)
    job = producer.add(tokens)
    producer.run_until(job.request.is_finished)
    return job.params


def is_kept_waiting(engine, job):
    """Tells whether the request has still computed nothing after 20 more steps."""
    engine.await_lookups()
    for _ in range(20):
        engine.step()
    return not job.computed_tokens

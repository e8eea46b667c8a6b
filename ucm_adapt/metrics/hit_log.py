"""The line that each request leaves in the log, under either engine."""

from ucm_adapt.log import logger


def log_hits(
    request_id: str, prompt_tokens: int, local_hit: int, loaded: int, block_tokens: int
) -> None:
    """Takes tokens, and logs blocks. The line has upstream UCM's wording."""
    logger.info(
        "request_id: %s, total_blocks_num: %d, hit hbm: %d, hit external: %d",
        request_id,
        prompt_tokens // block_tokens,
        local_hit // block_tokens,
        -(-loaded // block_tokens),
    )

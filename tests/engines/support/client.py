"""Asks a real server for completions, and checks them against transformers."""

import json

from tests.cpu_engines.models import Answer, reference


def complete(server, prompt, count=4, headers=(), **fields):
    """Returns a greedy answer, and the hits that the server logged for the request."""
    body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    body |= {"logprobs": 0, "return_token_ids": True, **fields}
    with server.post("/v1/completions", body, headers) as stream:
        response = json.load(stream)
    (choice,) = response["choices"]
    answer = Answer(choice["token_ids"], choice["logprobs"]["token_logprobs"])
    return answer, server.hits(response["id"])


def correct_hits(server, model, prompt, count=4, **options):
    """Returns a request's hits, after checking its answer against transformers."""
    answer, hits = complete(server, prompt, count, **options)
    expected = reference(model, prompt, count)
    assert answer.matches(expected), (answer, expected)
    return hits

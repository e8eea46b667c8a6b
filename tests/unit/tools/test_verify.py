"""`ucm-adapt verify` against a fake server, which misbehaves as no real engine does on demand.

tests/engines/servers/test_two_servers.py runs the command against real servers.
"""

import collections
import http.server
import json
import math
import threading

import pytest

from ucm_adapt.cli import main
from ucm_adapt.tools.verify import verification
from ucm_adapt.tools.verify.answers import GeneratedToken, distance
from ucm_adapt.tools.verify.client import Client

KEY = "secret"


class Handler(http.server.BaseHTTPRequestHandler):
    """A fake engine. `server.behave` updates the counters and gives each log-probability."""

    def do_GET(self):
        server = self.server
        server.keys[self.path] = self.headers["Authorization"]
        if self.path in server.statuses:
            self.reply(server.statuses[self.path], '{"detail":\n"No"}')
        elif self.path == "/metrics":
            labels = '{model_name="a} 9\\n",engine="%d"}'
            lines = [
                f"ucm:{name}_total{labels % engine} {count / 2}"
                for name, count in server.counts.items()
                for engine in range(2)
            ]
            self.reply(200, "\n".join(lines))
        elif self.headers["Authorization"] != f"Bearer {KEY}":
            self.reply(401, "Unauthorized")
        else:
            self.reply(200, json.dumps({"data": [{"id": "model\x1b[2J"}]}))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.path in self.server.statuses:
            self.reply(self.server.statuses[self.path], "No")
            return
        with self.server.lock:
            self.server.counts.update(total_prefix_query_tokens=100, total_prefix_query_blocks=6)
            score = self.server.behave(self.server.counts, "cache_salt" in body)
        scores = {"tokens": ["a"], "token_logprobs": [score], "top_logprobs": [{"a": score}]}
        self.reply(200, json.dumps({"choices": [{"logprobs": score and scores}]}))

    def reply(self, status, text):
        self.send_response(status)
        if 300 <= status < 400:
            self.send_header("Location", "/elsewhere")
        self.end_headers()
        self.wfile.write(text.encode())

    def log_message(self, *_):
        pass


def hit(counts, salted):
    """The behaviour of a healthy server: an unsalted prompt is loaded from storage."""
    if not salted:
        counts.update(ucm_hit_tokens=96, ucm_hit_blocks=6, load_blocks=6, posix_served_blocks=6)
    return -1.0


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(verification, "QUIET_S", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("OPENAI_API_KEY", KEY)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.counts, server.keys = collections.Counter(load_blocks=1000), {}
        server.lock, server.behave = threading.Lock(), hit
        server.statuses = {}
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


@pytest.fixture
def verify(server, capsys):
    def verify(*flags, url=f"{server.url}/v1/"):
        status = main(["verify", url, "--prompts", "2", "--prompt-tokens", "100", *flags])
        return status, "".join(capsys.readouterr())

    return verify


def test_a_replay_reports_its_tier_with_the_servers_text_escaped(verify):
    status, text = verify("--replay")
    assert status == 0 and "192 of 200" in text and "each tier: posix 12" in text
    assert text.startswith(r"model\x1b[2J at ")


def test_other_clients_hits_do_not_pass_for_ours(server, verify):
    def busy(counts, salted):
        counts.update(total_prefix_query_tokens=100)
        return hit(counts, salted)

    server.behave = busy
    status, text = verify("--replay")
    assert status == 1 and "use a drained server" in text


def test_counters_that_never_settle_are_not_waited_for(server, verify, monkeypatch):
    def counts(client):
        server.counts.update(total_prefix_query_tokens=100)
        return plain_counts(client)

    plain_counts = Client.counts
    monkeypatch.setattr(Client, "counts", counts)
    monkeypatch.setattr(verification, "QUIET_S", 0.15)
    status, text = verify("--replay", "--timeout", "1e9")
    assert status == 1 and "use a drained server" in text


@pytest.mark.parametrize(
    ("from_files", "status", "expected_text"),
    [
        (6, 0, "each tier: posix 12\n"),
        (2, 0, "each tier: cache 8, posix 4\n"),
        (0, 1, "all from the server's own memory"),
    ],
)
def test_a_block_counts_for_the_tier_that_had_it(server, verify, from_files, status, expected_text):
    def read_ahead(counts, salted):
        if not salted:
            counts.update(cache_served_blocks=6, posix_served_blocks=from_files - 6)
        return hit(counts, salted)

    server.behave = read_ahead
    found, text = verify("--replay")
    assert found == status and expected_text in text


def test_a_hit_of_most_of_the_prompt_is_not_enough(server, verify):
    def short(counts, salted):
        counts.update({} if salted else {"ucm_hit_tokens": -32, "ucm_hit_blocks": -2})
        return hit(counts, salted)

    server.behave = short
    status, text = verify("--replay")
    assert status == 1 and "FAIL  hits     128 of 200" in text


@pytest.mark.parametrize(
    "counted",
    [
        {"declined_hit_tokens": 64, "ucm_hit_tokens": -64, "ucm_hit_blocks": -4},
        {"ended_load_tokens": 64},
    ],
)
def test_a_declined_load_is_reported_as_such(server, verify, counted):
    def declining(counts, salted):
        counts.update({} if salted else counted)
        return hit(counts, salted)

    server.behave = declining
    status, text = verify("--replay")
    assert status == 1 and "FAIL  hits     64 of 200" in text and "ok    loads" in text
    assert "declined to load 128 more" in text and "load_policy: always" in text


def test_a_salt_that_is_ignored_leaves_nothing_to_compare(server, verify):
    server.behave = lambda counts, salted: hit(counts, False)
    status, text = verify("--replay")
    assert status == 1 and "cache_salt is ignored" in text


@pytest.mark.parametrize(
    ("noise", "error", "status"), [(0, 0.1, 1), (0.05, 0.1, 0), (0.05, 0.3, 1), (2, 0, 1)]
)
def test_answers_may_differ_as_uncached_runs_do(server, verify, noise, error, status):
    def noisy(counts, salted):
        # Only the second round of uncached prompts gets the noise.
        is_batched_round = 400 < counts["total_prefix_query_tokens"] <= 600
        return hit(counts, salted) - (noise * is_batched_round if salted else error)

    server.behave = noisy
    assert verify("--replay")[0] == status


def test_not_a_number_fails_and_stays_valid_json(server, verify):
    server.behave = lambda counts, salted: hit(counts, salted) if salted else math.nan
    status, text = verify("--replay", "--format", "json")
    assert status == 1 and json.loads(text)["figures"]["difference"] is None


@pytest.mark.parametrize(
    ("counted", "status", "expected_text"),
    [
        ({"save_blocks": 6, "posix_stored_blocks": 6}, 0, "12 blocks were saved"),
        ({"save_blocks": 5, "save_dropped_blocks": 1}, 1, "2 blocks were dropped"),
        ({"save_blocks": 6, "cache_stored_blocks": 6}, 1, "left the server's memory"),
        ({}, 1, "as a kv_consumer does"),
        ({"declined_hit_tokens": 96}, 0, "already stored, and their loads declined"),
    ],
)
def test_the_first_run_requires_saves(server, verify, counted, status, expected_text):
    server.behave = lambda counts, salted: counts.update(counted) or -1.0
    found, text = verify("--timeout", "60" if counted else "1")
    assert found == status and expected_text in text


def test_errors_name_their_cause(server, verify):
    def error(*flags, **options):
        status, text = verify(*flags, **options)
        assert status == 2
        return text

    assert "answered 401: Unauthorized; give --api-key" in error("--api-key", "wrong")
    assert "no HTTP header" in error("--api-key", "a\nb")
    assert "expected a URL" in error(url=server.url.removeprefix("http://"))
    server.behave = lambda counts, salted: None
    assert "gave no log-probabilities" in error()
    server.counts.clear()
    assert "has no ucm: metrics" in error()


@pytest.mark.parametrize(
    ("path", "status", "advice"),
    [
        ("/metrics", 404, "--enable-metrics"),
        ("/metrics", 400, "--metrics-url"),
        ("/v1/models", 404, "without a path"),
        ("/v1/models", 407, "no_proxy"),
        ("/v1/models", 502, "a router or a proxy"),
        ("/v1/models", 503, "starting"),
        ("/v1/completions", 307, "sends us on to /elsewhere"),
        ("/v1/completions", 400, "--prompt-tokens"),
        ("/v1/completions", 403, "the key that the server was given"),
        ("/v1/completions", 404, "--model"),
        ("/v1/completions", 413, "--prompt-tokens"),
        ("/v1/completions", 422, "token ids"),
        ("/v1/completions", 429, "--prompts"),
        ("/v1/completions", 500, "the server's log"),
        ("/v1/completions", 504, "gave up waiting"),
    ],
)
def test_every_status_comes_with_what_to_do(server, verify, path, status, advice):
    server.statuses[path] = status
    found, text = verify()
    assert found == 2 and f"{path} answered {status}" in text and advice in text
    assert text.count("\n") == 1


def test_a_malformed_metric_is_an_error(server, verify):
    server.counts['load_blocks_total{engine="0"} many\n#'] = 1
    status, text = verify()
    assert status == 2 and "gives a malformed metric" in text and "many" in text


def test_the_key_is_not_sent_to_another_host_for_its_metrics(server, verify):
    elsewhere = f"http://localhost:{server.server_port}"
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "*")
        assert verify("--replay", "--metrics-url", f"{elsewhere}/metrics")[0] == 0
    assert server.keys == {"/v1/models": f"Bearer {KEY}", "/metrics": None}


def test_a_differing_token_counts_by_its_lead():
    near = {"a": -1.0, "b": -1.01, "c": -3.0}
    after = GeneratedToken("x", -9.0, {})
    a, b = GeneratedToken("a", -1.0, near), GeneratedToken("b", -1.0, {"b": -1.0, "a": -1.01})
    assert distance([a, a], [b, after]) == pytest.approx(0.01)
    assert distance([a], [GeneratedToken("z", -1.0, {"z": -1.0})]) == 2

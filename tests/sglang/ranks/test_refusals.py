"""The parallel and disaggregated launches that are refused, each before its weights load."""

import pytest

from tests.cpu_engines.sglang_server import backend
from tests.sglang.launching import UNPATCHED, dynamic, log_of_failed, serve, serve_with
from tests.sglang.ranks.disaggregated import OFFLOAD, RADIX_CACHE, serve_decode
from tests.sglang.ranks.launches import DECODE_CONTEXT, LAUNCHES, STAGES
from tests.sglang.startup.test_refusals import refusal_of

pytestmark = pytest.mark.full


@pytest.mark.parametrize(
    ("flags", "refused"),
    [
        ((), f"has no effect: a decode server needs {OFFLOAD[0]} or {RADIX_CACHE[0]}"),
        (OFFLOAD + RADIX_CACHE, f"cannot cache {OFFLOAD[0]} with --enable-hierarchical-cache"),
        (
            (*OFFLOAD, "--disaggregation-transfer-backend", "fake"),
            "cannot cache --disaggregation-transfer-backend fake",
        ),
    ],
    ids=["no cache", "two caches", "no transfer"],
)
def test_a_decode_server_that_would_save_nothing_of_use(corrupt_model, store, flags, refused):
    assert refused in refusal_of(serve_decode(corrupt_model(), store, *flags))


def test_a_decode_server_needs_the_patches(model, store):
    line = (*dynamic(storage_backends=store), "--disaggregation-mode", "decode", *RADIX_CACHE)
    log = log_of_failed(serve_with(model, store.parent, *line, env=UNPATCHED))
    assert "a decode server (--disaggregation-mode decode) only with ENABLE_UCM_PATCH=1" in log


if "stages" in LAUNCHES:

    def test_a_running_pipeline_refuses_the_backend_and_goes_on(model, store):
        _, name, _, settings = backend({"storage_backends": store})
        attach = {
            "hicache_storage_backend": name,
            "hicache_storage_backend_extra_config_json": settings,
        }
        with serve_with(model, store.parent, *STAGES, "--enable-hierarchical-cache") as server:
            with pytest.raises(OSError, match="400"):
                server.command("/hicache/storage-backend", "PUT", **attach)
            assert "with pipeline parallelism, name ucm-adapt at the server's start" in server.log
            server.ask([1, 2, 3], 1)

else:

    def test_stages_that_would_not_agree_on_a_hit(corrupt_model, store):
        one_core = {"SGLANG_CPU_OMP_THREADS_BIND": "0"}  # this release counts within a stage
        log = refusal_of(serve(corrupt_model(), store, *STAGES, env=one_core))
        assert "pipeline parallelism (--pp-size above 1) on this release: upgrade SGLang" in log


if "decode context" not in LAUNCHES:

    def test_sglang_itself_refuses_storage_with_decode_context(corrupt_model, store):
        log = refusal_of(serve(corrupt_model("mla"), store, *DECODE_CONTEXT, ranks=2))
        assert "--hicache-storage-backend (L3) with --dcp-size > 1 is not" in log

"""The `trial` topic: starts a real server, restarts it, and runs `ucm-adapt verify` on both."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ucm_adapt.config import Settings
from ucm_adapt.tools.doctor import child
from ucm_adapt.tools.doctor.devices.inventory import Accelerator
from ucm_adapt.tools.doctor.findings import Finding, Level, Topic
from ucm_adapt.tools.doctor.software.configuration import DEFAULTS
from ucm_adapt.tools.doctor.trial import launches
from ucm_adapt.tools.doctor.trial.server import StartError, serving
from ucm_adapt.tools.output.progress import Status
from ucm_adapt.tools.verify.client import Client, ServerError
from ucm_adapt.tools.verify.report import Report
from ucm_adapt.tools.verify.verification import Verification

PROMPTS = 2
PROMPT_TOKENS = 700

# The replay adds this many tokens to its prompts if `Launch.needs_longer_prompt` is set.
_CONTINUATION_TOKENS = 2
# The difference that is allowed in a log-probability. It is two steps of bfloat16 at the size of
# these models' logits. Zeroing one of a prompt's five blocks changes an answer by 0.18 or more.
_TOLERANCE = 0.07
_QUIET_S = 2.0
_WRITE_TIMEOUT_S = 300
# The trial takes from the user's settings only those that decide how KV reaches the device. It has
# a store directory of its own.
_INHERITED_SETTINGS = (
    *("cuda_copy", "copy_timeout_ms", "cache_stream_number"),
    *("use_layerwise", "hybrid_linear_attention_layerwise"),
)
_CHANGE_RELEASE = "upgrade ucm-adapt, or go back to a release that `ucm-adapt check --all` lists"


def diagnose(
    engine: str, settings: Settings, device: Accelerator | None, progress: Status
) -> Iterator[Finding]:
    """Runs the trial twice: on a full-attention model, and on a hybrid one."""
    for kind in ("plain", launches.ENGINES[engine].hybrid(device)):
        yield run_trial(engine, kind, settings, device, progress)


def run_trial(
    engine: str, kind: str, settings: Settings, device: Accelerator | None, progress: Status
) -> Finding:
    """Runs the trial on one model. If it fails, its directory is kept for the engine's logs."""
    directory = Path(tempfile.mkdtemp(prefix="ucm-adapt-trial-"))
    finding = None
    try:
        finding = _Trial(engine, kind, directory, progress).run(settings, device)
        return finding
    finally:
        if finding is None or finding.level is Level.OK:
            shutil.rmtree(directory)


@dataclass
class _Trial:
    """The trial of one engine on one kind of model, in a temporary directory."""

    engine: str
    kind: str
    directory: Path
    progress: Status

    def run(self, settings: Settings, device: Accelerator | None) -> Finding:
        model, store = self.directory / "model", self.directory / "store"
        store.mkdir()
        self._show("writing it")
        try:
            list(
                child.results(
                    f"{__package__}.tiny_models:write", self.kind, model, timeout_s=_WRITE_TIMEOUT_S
                )
            )
        except child.ChildError as error:
            return self._failure(f"cannot write the model: {error}", "reinstall the engine")

        configured, defaults = settings.as_mapping(), DEFAULTS.as_mapping()
        trial_settings = {
            key: configured[key]
            for key in _INHERITED_SETTINGS
            if configured.get(key) != defaults.get(key)
        }
        # A lookup may take as long as a load here, so that a busy machine does not fail the trial.
        trial_settings |= {
            "storage_backends": str(store),
            "lookup_timeout_ms": defaults["timeout_ms"],
        }
        launch = launches.ENGINES[self.engine].launch(self.kind, model, trial_settings, device)
        try:
            return self._store_restart_and_replay(launch)
        except (StartError, ServerError) as error:
            return self._retry_without_ucm_adapt(launch, error)

    def _store_restart_and_replay(self, launch: launches.Launch) -> Finding:
        command = child.python_command(launch.module, *launch.flags, *launch.cache_flags)
        self._show("starting a server")
        with serving(command, launches.environment(), self.directory / "first.log") as client:
            storing = self._verification(client, PROMPT_TOKENS)
            if launch.needs_longer_prompt:
                # With one generated token, the request's KV ends exactly where its prompt does.
                storing.answer_tokens = 1
            stored = storing.store()
        if not stored.passed:
            text = f"the first server's saves failed: {stored.checks[0].found}"
            return self._failure(text, _CHANGE_RELEASE, stored)
        self._show("restarting the server")
        tokens = PROMPT_TOKENS + (_CONTINUATION_TOKENS if launch.needs_longer_prompt else 0)
        with serving(command, launches.environment(), self.directory / "second.log") as client:
            return self._assess(self._verification(client, tokens).replay())

    def _verification(self, client: Client, tokens: int) -> Verification:
        client.require_metrics()
        return Verification(
            client,
            client.model(),
            seed=0,
            prompts=PROMPTS,
            tokens=tokens,
            tolerance=_TOLERANCE,
            progress=lambda _, label: self._show(label),
            quiet_s=_QUIET_S,
        )

    def _assess(self, replay: Report) -> Finding:
        hits, loads, answers = replay.checks
        if not hits.passed:
            return self._failure(f"after a restart, only {hits.found}", _CHANGE_RELEASE, replay)
        if not loads.passed:
            fix = "see which copy paths work above, and set cuda_copy to one"
            return self._failure(f"after a restart, {loads.found}", fix, replay)
        if not answers.passed:
            fix = f"do not serve such a model with ucm-adapt here; {_CHANGE_RELEASE}"
            return self._failure(f"the answers are not equal: {answers.found}", fix, replay)
        text = f"after a restart, {hits.found}, with equal answers"
        return self._topic.ok(text, **replay.figures)

    def _retry_without_ucm_adapt(self, launch: launches.Launch, error: Exception) -> Finding:
        """Starts the server without ucm-adapt, to tell our failure from the engine's own."""
        what = "did not start" if isinstance(error, StartError) else "failed a request"
        self._show("starting a server without ucm-adapt")
        command = child.python_command(launch.module, *launch.flags)
        variables = launches.environment() | {"ENABLE_UCM_PATCH": "0"}
        try:
            with serving(command, variables, self.directory / "without-ucm-adapt.log") as client:
                client.complete(client.model(), [1] * PROMPT_TOKENS)
        except (StartError, ServerError) as engine_error:
            return self._failure(
                f"the server {what}: {error}\nIt fails without ucm-adapt too: {engine_error}",
                "mend the engine's installation, or free 5 GiB of the first device's memory",
            )
        return self._failure(
            f"the server {what}: {error}\nIt works without ucm-adapt.",
            f"do as that error says, or else {_CHANGE_RELEASE}",
        )

    def _failure(self, text: str, fix: str, report: Report | None = None) -> Finding:
        text += f"\nThe engine's logs are kept in {self.directory}"
        figures = report.figures if report else {}
        return self._topic.problem(text, fix, logs=str(self.directory), **figures)

    @property
    def _topic(self) -> Topic:
        return Topic("trial", f"{self.engine}, {self.kind} model")

    def _show(self, step: str) -> None:
        self.progress(f"{self._topic.subject}: {step}")

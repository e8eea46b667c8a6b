"""The trial: a real server stores some prompts, restarts, and has to reuse them."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from ucm_adapt.config import Settings
from ucm_adapt.tools.doctor import child
from ucm_adapt.tools.doctor.devices.inventory import Accelerator
from ucm_adapt.tools.doctor.findings import Finding, Level, Topic
from ucm_adapt.tools.doctor.software.configuration import DEFAULTS
from ucm_adapt.tools.doctor.trial import launches
from ucm_adapt.tools.doctor.trial.server import StartError, serving
from ucm_adapt.tools.verify import verification
from ucm_adapt.tools.verify.client import Client, ServerError
from ucm_adapt.tools.verify.report import Report

PROMPTS = 2
PROMPT_TOKENS = 700

_NEXT_TURN_TOKENS = 2
# In a log-probability: two steps of bfloat16 in these models' logits. One zeroed block of the five
# moves an answer by 0.18 or more.
_TOLERANCE = 0.07
_QUIET_S = 2.0
_WRITE_S = 300
# The user's settings that decide how KV reaches the device. The directory is the trial's own.
_CARRIED_OVER = (
    *("cuda_copy", "copy_timeout_ms", "cache_stream_number"),
    *("use_layerwise", "hybrid_linear_attention_layerwise"),
)
_ANOTHER_RELEASE = "upgrade ucm-adapt, or go back to a release that `ucm-adapt check --all` lists"

Progress = Callable[[str], None]


def examine(
    engine: str, settings: Settings, device: Accelerator | None, progress: Progress
) -> Iterator[Finding]:
    for kind in ("plain", launches.ENGINES[engine].hybrid(device)):
        yield try_model(engine, kind, settings, device, progress)


def try_model(
    engine: str, kind: str, settings: Settings, device: Accelerator | None, progress: Progress
) -> Finding:
    """A trial that fails keeps its directory, with the engine's logs."""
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
    engine: str
    kind: str
    directory: Path
    progress: Progress

    def run(self, settings: Settings, device: Accelerator | None) -> Finding:
        model, store = self.directory / "model", self.directory / "store"
        store.mkdir()
        self._say("writing it")
        try:
            list(
                child.results(
                    f"{__package__}.tiny_models:write", self.kind, model, patience=_WRITE_S
                )
            )
        except child.ChildError as error:
            return self._failure(f"cannot write the model: {error}", "reinstall the engine")

        ours, defaults = settings.as_mapping(), DEFAULTS.as_mapping()
        changed = {key: ours[key] for key in _CARRIED_OVER if ours.get(key) != defaults.get(key)}
        # A busy machine is no failure, so lookups may take as long as loads.
        changed |= {"storage_backends": str(store), "lookup_timeout_ms": defaults["timeout_ms"]}
        launch = launches.ENGINES[self.engine].launch(self.kind, model, changed, device)
        try:
            return self._restart(launch)
        except (StartError, ServerError) as error:
            return self._blame(launch, error)

    def _restart(self, launch: launches.Launch) -> Finding:
        command = child.python(launch.module, *launch.flags, *launch.cache_flags)
        self._say("starting a server")
        with serving(command, launches.environment(), self.directory / "first.log") as client:
            storing = self._verification(client, PROMPT_TOKENS)
            if launch.hits_next_turn_only:
                storing.answer_tokens = 1  # so that the request's KV ends where its prompt does
            stored = storing.store()
        if not stored.passed:
            text = f"the first server's saves failed: {stored.checks[0].found}"
            return self._failure(text, _ANOTHER_RELEASE, stored)
        self._say("restarting the server")
        tokens = PROMPT_TOKENS + _NEXT_TURN_TOKENS * launch.hits_next_turn_only
        with serving(command, launches.environment(), self.directory / "second.log") as client:
            return self._judge(self._verification(client, tokens).replay())

    def _verification(self, client: Client, tokens: int) -> verification.Trial:
        client.require_metrics()
        return verification.Trial(
            *(client, client.model(), 0, PROMPTS, tokens, _TOLERANCE),
            lambda _, label: self._say(label),
            _QUIET_S,
        )

    def _judge(self, replay: Report) -> Finding:
        hits, loads, answers = replay.checks
        if not hits.passed:
            return self._failure(f"after a restart, only {hits.found}", _ANOTHER_RELEASE, replay)
        if not loads.passed:
            fix = "see which copy paths work above, and set cuda_copy to one"
            return self._failure(f"after a restart, {loads.found}", fix, replay)
        if not answers.passed:
            fix = f"do not serve such a model with ucm-adapt here; {_ANOTHER_RELEASE}"
            return self._failure(f"the answers are not equal: {answers.found}", fix, replay)
        text = f"after a restart, {hits.found}, with equal answers"
        return self._topic.ok(text, **replay.figures)

    def _blame(self, launch: launches.Launch, error: Exception) -> Finding:
        """Tell our failure from the engine's own, by a run without us."""
        what = "did not start" if isinstance(error, StartError) else "failed a request"
        self._say("starting a server without ucm-adapt")
        command = child.python(launch.module, *launch.flags)
        variables = launches.environment() | {"ENABLE_UCM_PATCH": "0"}
        try:
            with serving(command, variables, self.directory / "without-ucm-adapt.log") as client:
                client.complete(client.model(), [1] * PROMPT_TOKENS)
        except (StartError, ServerError) as its_own:
            return self._failure(
                f"the server {what}: {error}\nIt fails without ucm-adapt too: {its_own}",
                "mend the engine's installation, or free 5 GiB of the first device's memory",
            )
        return self._failure(
            f"the server {what}: {error}\nIt works without ucm-adapt.",
            f"do as that error says, or else {_ANOTHER_RELEASE}",
        )

    def _failure(self, text: str, fix: str, report: Report | None = None) -> Finding:
        text += f"\nThe engine's logs are kept in {self.directory}"
        figures = report.figures if report else {}
        return self._topic.problem(text, fix, logs=str(self.directory), **figures)

    @property
    def _topic(self) -> Topic:
        return Topic("trial", f"{self.engine}, {self.kind} model")

    def _say(self, step: str) -> None:
        self.progress(f"{self._topic.subject}: {step}")

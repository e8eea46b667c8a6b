"""A made-up engine called `motor`, and the means to check our code or a plugin against it."""

import textwrap
import zipfile
from pathlib import Path

from packaging.version import Version

from ucm_adapt.check import projects
from ucm_adapt.check.checker import Checker
from ucm_adapt.check.source import targets
from ucm_adapt.compat import matrix


def write(root, files):
    """Write files, given by relative path and indented text, under `root`. Return `root`."""
    for name, text in files.items():
        path = Path(root, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(textwrap.dedent(text).lstrip("\n"), encoding="utf-8")
    return root


def write_wheel(path, files, name="motor", version="2.0"):
    info = f"{name}-{version}.dist-info"
    with zipfile.ZipFile(path, "w") as wheel:
        wheel.writestr(
            f"{info}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n"
        )
        wheel.writestr(f"{info}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\n")
        for member, text in files.items():
            wheel.writestr(member, textwrap.dedent(text))
    return path


class Workspace:
    """Writes an engine and some code to a temporary directory, and runs the check on them.

    Each `engine` argument is the text of motor/core.py, or a dict of files inside motor/.
    """

    def __init__(self, directory):
        self._directory = directory
        self._count = 0

    def release(self, engine, version="2.0"):
        files = {"__init__.py": ""} | (engine if isinstance(engine, dict) else {"core.py": engine})
        root = self._fresh()
        write(root / "motor", files)
        return targets.open_release(str(root), ["motor"], version)

    def checker(self, engine, adapter="", *, patches=None, table="", version="2.0", extensions=()):
        root = self._fresh()
        files = {"ucm_adapt/motor/__init__.py": adapter}
        files["matrix.toml"] = f'[motor]\ntested = ["1.0", "2.0"]\n{table}'
        write(root, files | {f"patches/{name}.py": text for name, text in (patches or {}).items()})
        motor = matrix.load(root / "matrix.toml")["motor"]
        project = projects.our_code(motor, extensions, root / "ucm_adapt")
        return Checker(motor, self.release(engine, version), project)

    def ours(self, *args, **options):
        """Check code in strict mode, as our own adapter and patches are."""
        return self.checker(*args, **options).report()

    def plugin(self, engine, code, exclude=()):
        """Check `code`, the text of addon.py or a dict of files, as someone else's plugin."""
        root = write(self._fresh(), code if isinstance(code, dict) else {"addon.py": code})
        project = projects.plugin(targets.open_plugin(str(root)), "motor", exclude)
        motor = matrix.Engine("motor", (Version("2.0"),), {}, {})
        return Checker(motor, self.release(engine), project).report()

    def _fresh(self):
        self._count += 1
        return self._directory / str(self._count)


def finding_lines(report):
    """Return each finding as `severity: kind: symbol`, leaving out the module motor.core."""
    return [
        f"{f.severity.value}: {f.kind.value}: {f.symbol.removeprefix('motor.core:')}"
        for f in report.findings
    ]

"""A made-up engine called `motor`, and code of ours or a plugin's to check against it."""

import textwrap
import zipfile
from pathlib import Path

from packaging.version import Version

from ucm_adapt.check import projects
from ucm_adapt.check.checker import Checker
from ucm_adapt.check.source import targets
from ucm_adapt.compat import matrix


def write(root, files):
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


class Bench:
    """`engine` is the text of motor/core.py, or several files by their paths inside motor/."""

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
        subject = projects.our_code(motor, extensions, root / "ucm_adapt")
        return Checker(motor, self.release(engine, version), subject)

    def ours(self, *args, **options):
        return self.checker(*args, **options).report()

    def plugin(self, engine, code, exclude=()):
        root = write(self._fresh(), code if isinstance(code, dict) else {"addon.py": code})
        subject = projects.plugin(targets.open_plugin(str(root)), "motor", exclude)
        motor = matrix.Engine("motor", (Version("2.0"),), {}, {})
        return Checker(motor, self.release(engine), subject).report()

    def _fresh(self):
        self._count += 1
        return self._directory / str(self._count)


def summary(report):
    """Each finding as `severity: kind: symbol`, without the module where that is motor.core."""
    return [
        f"{f.severity.value}: {f.kind.value}: {f.symbol.removeprefix('motor.core:')}"
        for f in report.findings
    ]

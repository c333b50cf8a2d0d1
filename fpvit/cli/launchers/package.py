"""Chooses what TPU workers install, and refuses what they could not install.

Workers get one Python version and the versions in fpvit's constraints file, whatever the launching
machine runs.
"""

import email
import functools
import importlib
import importlib.metadata
import re
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Sequence
from email.message import Message
from pathlib import Path
from urllib.parse import unquote, urlsplit

from packaging import tags
from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import InvalidWheelFilename, canonicalize_name, parse_wheel_filename

from fpvit import __version__
from fpvit.base.errors import InputError
from fpvit.cli.launchers import shell

PYTHON_VERSION = (3, 11)  # CI and the Dockerfile run the same version.
PYTHON = ".".join(map(str, PYTHON_VERSION))
OWN_WHEEL = f"fpvit-{__version__}-py3-none-any.whl"
CONSTRAINTS = "fpvit-constraints.txt"  # This is the file's name on the workers.
PACKAGED_CONSTRAINTS = "fpvit/constraints.txt"
_URL_SCHEMES = ("https://", "http://", "git+https://", "git+ssh://")
_LATE_PYTHON = f"{PYTHON}.99"  # uv fetches the latest patch release.
_WORKER_MARKERS = {
    "implementation_name": "cpython",
    "os_name": "posix",
    "platform_machine": "x86_64",
    "platform_python_implementation": "CPython",
    "platform_system": "Linux",
    "python_full_version": _LATE_PYTHON,
    "python_version": PYTHON,
    "sys_platform": "linux",
}
_WORKER_GLIBC = 35  # The images are Ubuntu 22.04, which has glibc 2.35.


class Package:
    """Describes the fpvit that the workers install: the running one, a wheel or a URL.

    Making one raises `InputError` if the install is sure to fail. `others` are further
    requirements to install with it.
    """

    def __init__(self, source: str | None, others: Sequence[str] = ()) -> None:
        self.source, self.others = source, list(others)
        self.is_url = source is not None and source.startswith(_URL_SCHEMES)
        self.constraints = _own_constraints()
        if source is None:
            self.wheel: str | None = OWN_WHEEL
            self._require_installable(_own_metadata(), "This fpvit")
        elif self.is_url:
            self.wheel = None
            _require_usable_url(source)
        else:
            path = Path(source).expanduser()
            self.wheel = path.name
            self._require_installable(self._read_wheel(path), source)
        if not self.is_url:  # A URL may bring other constraints.
            for text in self.others:
                self._require_allowed(parse_requirement(text), "--requirement")

    @property
    def files(self) -> list[str]:
        """Returns the names of the files that `put_files` writes."""
        return [self.wheel, CONSTRAINTS] if self.wheel else [CONSTRAINTS]

    @property
    def requirements(self) -> list[str]:
        """Returns what to ask the installer for."""
        own = f"./{self.wheel}[tpu]" if self.wheel else f"fpvit[tpu] @ {self.source}"
        return [own, *self.others]

    def put_files(self, folder: Path) -> None:
        """Writes the constraints, and the wheel if there is one, into `folder`."""
        (folder / CONSTRAINTS).write_text(self.constraints, encoding="utf-8")
        if self.source is None:
            _pack(folder)
        elif self.wheel:
            shutil.copy(Path(self.source).expanduser(), folder)

    def _read_wheel(self, path: Path) -> Message:
        """Returns the wheel's metadata, and takes its constraints if it has any."""
        try:
            with zipfile.ZipFile(path) as wheel:
                _require_usable_name(path.name)
                (name,) = (n for n in wheel.namelist() if re.fullmatch(r"[^/]+-info/METADATA", n))
                if wheel.testzip():
                    raise zipfile.BadZipFile
                if PACKAGED_CONSTRAINTS in wheel.namelist():
                    self.constraints = wheel.read(PACKAGED_CONSTRAINTS).decode()
                return email.message_from_bytes(wheel.read(name))
        except InputError:
            raise
        except (OSError, ValueError, zipfile.BadZipFile, zlib.error):
            raise InputError(
                f"--package {self.source} is neither a wheel of fpvit nor an https:// or "
                "git+https:// URL. Leave it out to send the fpvit that is running."
            ) from None

    def _require_installable(self, metadata: Message, name: str) -> None:
        if _LATE_PYTHON not in SpecifierSet(pythons := metadata["Requires-Python"] or ""):
            raise InputError(f"{name} needs Python {pythons}, and the workers get {PYTHON}.")
        if "tpu" not in metadata.get_all("Provides-Extra", []):
            raise InputError(f"{name} has no extra 'tpu', so the workers could not use their TPUs.")
        if "jax" not in worker_pins(self.constraints):
            raise InputError(f"The constraints of {name} pin no jax for Python {PYTHON} on Linux.")
        for text in metadata.get_all("Requires-Dist", []):
            self._require_allowed(parse_requirement(text), name)

    def _require_allowed(self, wanted: Requirement, name: str) -> None:
        pinned = worker_pins(self.constraints).get(canonicalize_name(wanted.name))
        if pinned and _applies(wanted) and not wanted.specifier.contains(pinned, prereleases=True):
            raise InputError(
                f"{name} needs {wanted.name}{wanted.specifier}, but the workers get version "
                f"{pinned}, as {PACKAGED_CONSTRAINTS} says. Change one of the two."
            )


@functools.cache
def worker_pins(constraints: str) -> dict[str, str]:
    """Returns the version of each package that a constraints file gives a worker."""
    lines = (line.partition("#")[0].strip() for line in constraints.splitlines())
    parsed = [parse_requirement(line) for line in lines if line and not line.startswith("-")]
    return {
        canonicalize_name(one.name): clause.version
        for one in filter(_applies, parsed)
        for clause in one.specifier
        if clause.operator == "==" and "*" not in clause.version
    }


@functools.cache
def modules_on_workers(requirements: tuple[str, ...]) -> dict[str, bool]:
    """Maps each top-level module that is installed here to whether the workers will have it too.

    They get fpvit's dependencies, the `requirements`, and whatever these depend on.
    """
    waiting = list(map(parse_requirement, requirements))
    for one in waiting:
        if not any(importlib.metadata.distributions(name=one.name)):
            raise InputError(
                f"--requirement {one} is not installed here. Install it, so that the config can be "
                "checked with it."
            )
    waiting.append(Requirement("fpvit[tpu]"))
    seen = set()
    while waiting:
        wanted = waiting.pop()
        if (key := (canonicalize_name(wanted.name), frozenset(wanted.extras))) in seen:
            continue
        seen.add(key)
        for found in importlib.metadata.distributions(name=wanted.name):
            extras = [{"extra": extra} for extra in ("", *wanted.extras)]
            needs = map(Requirement, found.requires or [])
            waiting += [n for n in needs if not n.marker or any(map(n.marker.evaluate, extras))]
    names = {name for name, _ in seen}
    return {
        module: any(canonicalize_name(owner or "") in names for owner in owners)
        for module, owners in _installed_modules().items()
    }


_installed_modules = functools.cache(importlib.metadata.packages_distributions)


def parse_requirement(text: str) -> Requirement:
    """Reads a requirement in pip's syntax."""
    try:
        return Requirement(text)
    except InvalidRequirement:
        raise InputError(f"{text!r} is not a requirement, such as equinox==0.13.0.") from None


def installer() -> str:
    """Returns the requirement for uv, which fetches the workers' Python and installs fpvit."""
    return f"uv=={worker_pins(_own_constraints())['uv']}"


def _applies(requirement: Requirement) -> bool:
    marker = requirement.marker
    return marker is None or marker.evaluate(_WORKER_MARKERS | {"extra": "tpu"})


def _own_constraints() -> str:
    return (Path(__file__).parents[2] / "constraints.txt").read_text(encoding="utf-8")


def _require_usable_url(url: str) -> None:
    if not re.fullmatch(r"[a-z+]+://[^\s/\[\]]+(/\S*)?", url):
        raise InputError(f"--package {url!r} is not a valid URL.")
    if (name := unquote(urlsplit(url).path).rpartition("/")[2]).endswith(".whl"):
        _require_usable_name(name)


def _require_usable_name(wheel: str) -> None:
    try:
        project, _, _, offered = parse_wheel_filename(wheel)
    except InvalidWheelFilename:
        project = None
    if project != "fpvit":
        raise InputError(f"{wheel} is not the name of a wheel of fpvit, such as {OWN_WHEEL}.")
    platforms = [f"manylinux_2_{minor}_x86_64" for minor in range(_WORKER_GLIBC + 1)]
    platforms += ["manylinux2014_x86_64", "linux_x86_64"]
    python = f"cp{PYTHON.replace('.', '')}"
    accepted = {
        *tags.cpython_tags(PYTHON_VERSION, [python], platforms),
        *tags.compatible_tags(PYTHON_VERSION, python, platforms),
    }
    if not offered & accepted:
        raise InputError(
            f"{wheel} is not for the workers, which run Python {PYTHON} on x86 Linux. Build it on "
            "such a system, or with FPVIT_PURE_WHEEL=1."
        )


def _pack(folder: Path) -> None:
    """Packs the running fpvit, so that the workers get the code that was checked.

    The `build` library would need setup.py, which an installed fpvit no longer has.
    """
    hidden = shutil.ignore_patterns(".*", "__pycache__")
    with tempfile.TemporaryDirectory() as tree:
        for package in ("fpvit", "fpvit.configs", "fpvit.data_prep"):
            source = importlib.import_module(package).__path__[0]
            target = Path(tree, *package.split("."))
            if not target.exists():  # In a checkout, the last two lie outside the first.
                shutil.copytree(source, target, ignore=hidden)
        (info := Path(tree, f"fpvit-{__version__}.dist-info")).mkdir()
        (info / "METADATA").write_text(_own_metadata().as_string())
        (info / "WHEEL").write_text(
            "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        )
        (info / "entry_points.txt").write_text("[console_scripts]\nfpvit = fpvit.cli.main:main\n")
        # The wheel library has a command line, and no public Python interface.
        line = [sys.executable, "-P", "-m", "wheel", "pack", tree, f"--dest-dir={folder}"]
        if (done := shell.capture(line, 600)).returncode:
            raise InputError(f"This fpvit could not be packed:\n{shell.stderr_tail(done)}")


def _own_metadata() -> Message:
    try:
        installed = importlib.metadata.distribution("fpvit")
    except importlib.metadata.PackageNotFoundError:
        raise InputError("fpvit is not installed. Run 'pip install .' or give --package.") from None
    fields = ["Metadata-Version: 2.1", "Name: fpvit", f"Version: {__version__}"]
    for key in ("Requires-Python", "Provides-Extra"):
        fields += [f"{key}: {value}" for value in installed.metadata.get_all(key, [])]
    fields += [f"Requires-Dist: {value}" for value in installed.requires or []]
    return email.message_from_string("\n".join(fields) + "\n")

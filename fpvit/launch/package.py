"""The copy of fpvit that TPU workers install."""

import base64
import hashlib
import importlib
import importlib.metadata
import shutil
import zipfile
from pathlib import Path

from fpvit import __version__
from fpvit.errors import InputError

OWN_WHEEL = f"fpvit-{__version__}-py3-none-any.whl"
_PINNED = ("jax", "flax", "optax", "orbax-checkpoint", "grain")


def wheel_name(package: str | None) -> str | None:
    """The file that must be copied to the workers; a URL needs none."""
    if package is None:
        return OWN_WHEEL
    if package.startswith(("https://", "http://", "git+https://", "git+ssh://")):
        return None
    path = Path(package).expanduser()
    if not (path.match("fpvit-*-*-*-*.whl") and zipfile.is_zipfile(path)):
        raise InputError(
            f"--package {package} is neither a wheel of fpvit nor an https:// or git+https:// "
            "URL. Leave it out to send the fpvit that is running."
        )
    return path.name


def requirements(package: str | None) -> list[str]:
    if package is None:  # What was tried here, and the same again after each preemption.
        pins = [f"{name}=={importlib.metadata.version(name)}" for name in _PINNED]
        return [f"./{OWN_WHEEL}[tpu]", *pins]
    name = wheel_name(package)
    return [f"./{name}[tpu]" if name else f"fpvit[tpu] @ {package}"]


def put_wheel(package: str | None, folder: Path) -> None:
    if package is None:
        _pack(folder / OWN_WHEEL)
    elif wheel_name(package):
        shutil.copy(Path(package).expanduser(), folder)


def _pack(wheel: Path) -> None:
    """Packs the running fpvit, a checkout or an install, so workers get the code that was checked.

    A build would need the checkout, which a plain install no longer has.
    """
    files = {}
    for package in ("fpvit", "fpvit.configs", "fpvit.data_prep"):
        root = Path(importlib.import_module(package).__path__[0])
        for file in sorted(root.rglob("*")):
            inside = file.relative_to(root)
            if file.is_file() and not any(p.startswith((".", "__pycache__")) for p in inside.parts):
                files[f"{package.replace('.', '/')}/{inside.as_posix()}"] = file.read_bytes()
    info = f"fpvit-{__version__}.dist-info"
    files |= {f"{info}/{name}": text.encode() for name, text in _metadata().items()}
    record = [f"{name},sha256={_digest(data)},{len(data)}\n" for name, data in files.items()]
    files[f"{info}/RECORD"] = "".join([*record, f"{info}/RECORD,,\n"]).encode()
    with zipfile.ZipFile(wheel, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in files.items():
            archive.writestr(name, data)


def _metadata() -> dict[str, str]:
    try:
        installed = importlib.metadata.distribution("fpvit")
    except importlib.metadata.PackageNotFoundError:
        raise InputError("fpvit is not installed. Run 'pip install .' or give --package.") from None
    fields = ["Metadata-Version: 2.1", "Name: fpvit", f"Version: {__version__}"]
    for key in ("Requires-Python", "Provides-Extra"):
        fields += [f"{key}: {value}" for value in installed.metadata.get_all(key, [])]
    fields += [f"Requires-Dist: {value}" for value in installed.requires or []]
    return {
        "METADATA": "\n".join(fields) + "\n",
        "WHEEL": "Wheel-Version: 1.0\nGenerator: fpvit\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
        "entry_points.txt": "[console_scripts]\nfpvit = fpvit.cli.main:main\n",
    }


def _digest(data: bytes) -> str:
    return base64.urlsafe_b64encode(hashlib.sha256(data).digest()).decode().rstrip("=")

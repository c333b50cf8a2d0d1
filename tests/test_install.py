"""Checks that setup.py, the constraints file, Colab's versions and the installs all agree."""

import importlib.metadata
import os
import re
import runpy
import sys
from pathlib import Path
from unittest import mock

import pytest
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

ROOT = Path(__file__).parents[1]
PYTHONS = ("3.11", "3.12", "3.13")
BOUNDED = ("jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "grain", "array-record")
IN_COLAB = bool(os.environ.get("FPVIT_COLAB_WHEEL"))


def pins_in(file, python="3.11"):
    """Returns the version of each package that the file pins for this Python on Linux."""
    machine = {"python_version": python, "python_full_version": f"{python}.0"}
    machine |= {"sys_platform": "linux", "platform_machine": "x86_64"}
    pins = {}
    for line in file.read_text().splitlines():
        if not line.startswith("#"):
            pin = Requirement(line)
            (exact,) = pin.specifier
            assert (exact.operator, pin.extras) == ("==", set()), line
            if pin.marker is None or pin.marker.evaluate(machine):
                assert canonicalize_name(pin.name) not in pins, line
                pins[canonicalize_name(pin.name)] = Version(exact.version)
    return pins


def locked(python="3.11"):
    return pins_in(ROOT / "fpvit/constraints.txt", python)


def colab():
    return pins_in(ROOT / ".ci/colab-requirements.txt")


def ranges(requirements):
    return {canonicalize_name(r.name): r.specifier for r in map(Requirement, requirements)}


@pytest.fixture(scope="module")
def setup():
    """Gives the arguments that setup.py passes to setuptools."""
    setuptools = mock.MagicMock()
    with mock.patch.dict(sys.modules, setuptools=setuptools):
        runpy.run_path(str(ROOT / "setup.py"))
    return setuptools.setup.call_args.kwargs


@pytest.mark.parametrize("python", PYTHONS)
def test_every_requirement_of_every_extra_has_a_pin_in_its_range(python, setup):
    assert python in SpecifierSet(setup["python_requires"])
    pins = locked(python)
    for requirements in (setup["install_requires"], *setup["extras_require"].values()):
        for name, allowed in ranges(requirements).items():
            assert pins.get(name) and pins[name] in allowed, f"{name}: run .ci/lock"
    assert pins["jax-cuda12-plugin"] == pins["jaxlib"]


def test_every_python_gets_the_versions_that_ci_runs():
    assert locked("3.11") == locked("3.12") == locked("3.13")


@pytest.mark.parametrize("name", BOUNDED)
def test_a_range_ends_at_the_versions_that_ci_runs(name, setup):
    ends = {end.operator: Version(end.version) for end in ranges(setup["install_requires"])[name]}
    assert set(ends) == {">=", "<="}
    if name == "flax":  # Colab's is too old, so pip installs the newest in the range there.
        assert ends[">="] == locked()[name]
        assert ends["<="] == Version(importlib.metadata.version(name)) or not IN_COLAB
    else:
        assert [ends[">="], ends["<="]] == sorted([locked()[name], colab()[name]])


def test_of_colabs_packages_only_flax_is_out_of_range(setup):
    allowed = ranges(setup["install_requires"])
    refused = [
        name for name, pin in colab().items() if name in allowed and pin not in allowed[name]
    ]
    assert refused == ["flax"]


@pytest.mark.parametrize(
    "broken", ["jax==0.12.2", "array-record==0.8.1", "array-record==0.8.2", "ml-dtypes==0.7.0"]
)
def test_releases_known_to_be_broken_are_out_of_range(broken, setup):
    name, version = broken.split("==")
    assert version not in ranges(setup["install_requires"])[name]


@pytest.mark.skipif(IN_COLAB, reason="Colab has its own versions")
def test_the_installed_versions_are_the_pinned_ones():
    installed = {
        canonicalize_name(found.name): Version(found.version)
        for found in importlib.metadata.distributions()
    }
    pins = locked("{}.{}".format(*sys.version_info))
    different = {n: v for n, v in installed.items() if n in pins and v.public != pins[n].public}
    assert not different, "Install with --constraint fpvit/constraints.txt."
    assert set(BOUNDED) <= set(installed)


def test_our_list_of_colabs_versions_agrees_with_the_reference():
    reference = ROOT.parent / "shared/reference/colab-packages.txt"
    if not reference.is_file():
        pytest.skip("needs the reference list of Colab's packages")
    assert colab() == pins_in(reference)


def test_the_constraints_file_is_shipped_and_names_no_index(setup):
    assert "constraints.txt" in setup["package_data"]["fpvit"]
    assert not re.search(r"://|^\s*-", (ROOT / "fpvit/constraints.txt").read_text(), re.MULTILINE)


@pytest.mark.parametrize("script", ["Dockerfile", ".ci/run"])
def test_each_install_uses_the_constraints_file(script):
    installs = re.findall(r"(?m)^[^#\n]*pip install.*", (ROOT / script).read_text())
    assert installs
    assert all("--constraint fpvit/constraints.txt" in line for line in installs)


def test_the_image_has_the_python_that_ci_runs():
    (in_ci,) = re.findall(r"python(3\.\d+) -m venv", (ROOT / ".ci/run").read_text())
    assert set(re.findall(r"FROM python:([\d.]+)", (ROOT / "Dockerfile").read_text())) == {in_ci}


PRIVATE_JAX = re.compile(r"\bjax(lib)?(\.\w+)*\._[a-z]|from jax(lib)?\b[\w.]* import .*\b_[a-z]")


def test_no_source_file_uses_anything_private_of_jax():
    for use in ("import jax._src", "from jax import lax, _src", "import_module('jaxlib._jax')"):
        assert PRIVATE_JAX.search(use)
    patterns = ("fpvit/**/*.py", "configs/*.py", "data_prep/**/*.py", "notebooks/*.ipynb")
    files = [file for pattern in patterns for file in ROOT.glob(pattern)]
    assert len(files) > 100
    assert not [str(file) for file in files if PRIVATE_JAX.search(file.read_text())]

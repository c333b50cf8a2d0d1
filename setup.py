"""Describes the package and what it requires. Run .ci/lock after you change a requirement.

pyproject.toml holds the build system and the settings of the tools.
"""

import os
import platform
import re
import zlib
from pathlib import Path

from setuptools import Extension, find_packages, setup

# These two folders are installed inside fpvit, so that no generic name lands in site-packages.
NESTED = {"fpvit.configs": "configs", "fpvit.data_prep": "data_prep"}
BEAM = ["apache-beam>=2.78"]
ONNX = ["jax2onnx==0.17.1", "onnxruntime>=1.20"]
# These libraries break their interfaces, and one another, even in small releases. Each range runs
# from the oldest to the newest version that CI runs: see fpvit/constraints.txt and .ci/colab.
TESTED = [
    "array-record>=0.8.6,<=0.10.0",  # Keep this above 0.8.2, which cannot read gs://.
    "flax>=0.12.8,<=0.12.12",
    "grain>=0.2.18,<=0.2.19",
    "jax>=0.10.2,<=0.11.1",
    "jaxlib>=0.10.2,<=0.11.1",
    "optax>=0.2.8,<=0.2.9",
    "orbax-checkpoint>=0.11.36,<=0.12.8",
    "tensorflow-datasets==4.9.10",
]


def kernels(name: str, *flags: str) -> Extension:
    """Describes one build of the C kernels. An install without a compiler goes on without it."""
    root = Path(__file__).parent
    files = sorted(root.glob("fpvit/base/native/*.[ch]"))
    # fpvit/base/native/library.py loads only a build whose checksum is that of its own sources.
    checksum = zlib.crc32(b"".join(file.read_bytes() for file in files))
    paths = [file.relative_to(root).as_posix() for file in files]
    maths = ["-ffp-contract=fast", "-fno-math-errno", "-fno-trapping-math", "-fopenmp-simd"]
    return Extension(
        f"fpvit.base.native.{name}",
        sources=[path for path in paths if path.endswith(".c")],
        depends=paths,
        define_macros=[("SOURCE_CHECKSUM", f"{checksum}u")],
        extra_compile_args=["-O3", "-g0", "-fno-wrapv", *maths, *flags],
        libraries=["m"],
        optional=True,
        py_limited_api=True,  # The kernels are loaded by ctypes, so one wheel serves every Python.
    )


BUILDS = [kernels("portable")]
if platform.machine() == "x86_64":
    BUILDS.append(kernels("avx2", "-mavx2", "-mfma"))
    AVX512 = [f"-mavx512{part}" for part in ("f", "bw", "dq", "vl")]
    BUILDS.append(kernels("avx512", *AVX512, "-mfma", "-mprefer-vector-width=512"))

INIT = (Path(__file__).with_name("fpvit") / "__init__.py").read_text(encoding="utf-8")
(VERSION,) = re.findall(r'^__version__ = "(.+)"$', INIT, re.MULTILINE)

setup(
    name="fpvit",
    version=VERSION,
    description="Minutiae-guided fingerprint embeddings with Vision Transformers, in JAX",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    # The versions of Grain and ArrayRecord above have no wheels for Python 3.15.
    python_requires=">=3.11,<3.15",
    packages=[*find_packages(include=["fpvit", "fpvit.*"]), *NESTED],
    package_dir={"fpvit": "fpvit", **NESTED},
    package_data={
        "fpvit": ["constraints.txt", "py.typed"],
        "fpvit.front_ends.v2": ["weights.safetensors"],
        "fpvit.inference": ["trained_on_v1.json", "models/*/*"],
        "fpvit.base.native": ["*.c", "*.h"],
        "fpvit.evaluation": ["pages/*"],
    },
    # Without the kernels, a wheel that is built on one system can be installed on any other.
    ext_modules=[] if os.environ.get("FPVIT_PURE_WHEEL") else BUILDS,
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
    entry_points={"console_scripts": ["fpvit = fpvit.cli.main:main"]},
    install_requires=[
        *TESTED,
        "cloudpickle>=3",
        "etils[epath]>=1.9",
        "filelock>=3.12",
        "flatbuffers>=24",  # jax.export needs it.
        "gcsfs>=2025.5",
        "google-cloud-storage>=3",  # Orbax needs it to reach gs://.
        "google-crc32c>=1.6",  # It checks a gallery's vectors four times as fast as zlib does.
        "huggingface_hub>=0.30",
        "humanize>=4",
        "importlib_resources>=6",  # tensorflow-datasets needs it and does not say so.
        "jaxtyping>=0.3",
        "jinja2>=3.1",
        "lazy_loader>=0.4",
        "loky>=3.5",
        "matplotlib>=3.8",
        "ml-collections>=1.0",
        "ml-dtypes!=0.7.0",  # JAX needs this package, and that release takes seconds to import.
        "numpy>=2.1",
        "packaging>=23",
        "pillow>=10.1",
        "platformdirs>=4",
        "plotly>=5.24",
        "protobuf>=6.31",
        "psutil>=5.9",
        "safetensors>=0.4",
        "scikit-image>=0.25",
        "scikit-learn>=1.5",
        "scipy>=1.13",
        "tensorboardX>=2.6.4",
        "threadpoolctl>=3.5",
        "tqdm>=4.66",
        "universal-pathlib>=0.3.8",
        "wheel>=0.43",
        "wsq>=0.8",
    ],
    extras_require={
        "tpu": ["jax[tpu]"],
        "cuda": ["jax[cuda12]"],
        "cuda13": ["jax[cuda13]"],
        "beam": BEAM,
        # PyTorch is not listed, because its CUDA 13 libraries would overwrite those of "cuda".
        "bench": ["faiss-cpu>=1.9", "nbis-py>=0.1.3"],
        "onnx": ONNX,
        # Colab has `tensorflow` already, and `tensorflow-cpu` would overwrite its files.
        "tensorflow": ["tensorflow>=2.21,<=2.22.1", "ai-edge-quantizer==0.10.0"],
        "test": [
            "faiss-cpu>=1.9",
            "ipykernel>=6",
            "nbclient>=0.10",
            "nistitl>=0.6",
            "pgvector>=0.4",
            "playwright>=1.45",
            "psycopg[binary]>=3.2",
            "pytest>=8",
            "pytest-xdist>=3.8",
            "tensorboard>=2.18",
            "wandb>=0.19",
            *BEAM,
            *ONNX,
        ],
        "lint": ["import-linter>=2", "mypy>=1.10", "ruff>=0.6", "uv>=0.9"],
    },
)

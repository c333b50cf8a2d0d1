"""Packaging. pyproject.toml holds the build system and the settings of the tools."""

from pathlib import Path

from setuptools import find_packages, setup

# Installed inside fpvit, so that no generic name lands in site-packages.
NESTED = {"fpvit.configs": "configs", "fpvit.data_prep": "data_prep"}
BEAM = ["apache-beam>=2.78"]
ONNX = ["jax2onnx>=0.17", "onnxruntime>=1.20"]

setup(
    name="fpvit",
    version="0.1.0",
    description="Minutiae-guided fingerprint embeddings with Vision Transformers, in JAX",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    python_requires=">=3.11",
    packages=[*find_packages(include=["fpvit", "fpvit.*"]), *NESTED],
    package_dir={"fpvit": "fpvit", **NESTED},
    package_data={
        "fpvit": ["py.typed"],
        "fpvit.models": ["default/*"],
        "fpvit.reports": ["*.jinja"],
    },
    entry_points={"console_scripts": ["fpvit = fpvit.cli.main:main"]},
    install_requires=[
        "array-record>=0.8",
        "etils[epath]>=1.9",
        "filelock>=3.12",
        "flatbuffers>=24",  # For jax.export.
        "flax>=0.12",
        "gcsfs>=2025.5",
        "google-cloud-storage>=3",  # For Orbax on gs://.
        "grain>=0.2.12",
        "huggingface_hub>=0.30",
        "importlib_resources>=6",  # tensorflow-datasets needs it and does not say so.
        "jax>=0.10",
        "jaxtyping>=0.3",
        "jinja2>=3.1",
        "loky>=3.5",
        "matplotlib>=3.8",
        "ml-collections>=1.0",
        "ml-dtypes!=0.7.0",  # JAX's. That release takes seconds to import.
        "numpy>=2.0",
        "optax>=0.2.7",
        "orbax-checkpoint>=0.11.30",
        "pillow>=10.1",
        "platformdirs>=4",
        "protobuf>=6.31",
        "safetensors>=0.4",
        "scikit-image>=0.25",
        "scikit-learn>=1.5",
        "scipy>=1.13",
        "tensorboardX>=2.6.4",
        "tensorflow-datasets>=4.9.10",
        "tqdm>=4.66",
        "universal-pathlib>=0.3.8",
        "wsq>=0.8",
    ],
    extras_require={
        "tpu": ["jax[tpu]"],
        "cuda": ["jax[cuda12]"],
        "beam": BEAM,
        "bench": ["faiss-cpu>=1.9", "threadpoolctl>=3", "torch>=2.5"],
        "onnx": ONNX,
        "test": [
            "ipykernel>=6",
            "nbclient>=0.10",
            "pytest>=8",
            "pytest-xdist>=3.8",
            *BEAM,
            *ONNX,
        ],
        "lint": ["import-linter>=2", "mypy>=1.10", "ruff>=0.6"],
    },
)

"""Runs XLA's GPU compiler without a GPU, and reads what a compiled program asks of the memory.

The compiler comes with JAX's CUDA plug-in. Given a description of a GPU, it offers devices on which
a program compiles and cannot run.
"""

import importlib.util
import logging
import math
import re
from collections.abc import Iterator
from typing import NamedTuple

import jax
from jax.experimental import topologies

from fpvit.base.hardware import DeviceKind, Hardware

# For each compute capability, a multiprocessor has this many float32 units, threads and KiB of
# shared memory. The figures are from NVIDIA's CUDA programming guide.
_MULTIPROCESSORS = {
    "7.5": (64, 1024, 64),
    "8.0": (64, 2048, 164),
    "8.6": (128, 1536, 100),
    "8.9": (128, 1536, 100),
    "9.0": (128, 2048, 228),
    "10.0": (128, 2048, 228),
}
_GPUS_PER_HOST = 8
# A process that compiles for absent GPUs needs these variables. With them it opens no real device,
# and stores no untuned program where a real GPU would find it.
ENVIRONMENT = {"JAX_PLATFORMS": "cpu", "JAX_ENABLE_COMPILATION_CACHE": "false"}

_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(.*)")
# These instructions only name arrays that others have written.
_FREE = re.compile(r"parameter|constant|tuple|get-tuple-element|bitcast|opt-barrier|.*-done")
# The last result of a call to cuBLAS or cuDNN is its scratch space, which it need not touch.
_SCRATCH = re.compile(r"[su]8\[\d+\](\{0\})?\)$")

_log = logging.getLogger(__name__)


def can_compile_for(kind: DeviceKind) -> bool:
    """Tells whether this kind of device is a known GPU, and the `cuda` extra is installed."""
    plugins = ("jax_cuda12_plugin", "jax_cuda13_plugin")
    return kind.gpu is not None and any(map(importlib.util.find_spec, plugins))


def absent_gpus(hardware: Hardware) -> list[jax.Device]:
    """Returns devices for which programs can be compiled. No GPU is needed, and none is opened."""
    each = math.gcd(hardware.devices, _GPUS_PER_HOST)
    return topologies.get_topology_desc(
        platform="cuda",
        target_config=_target_config(hardware),
        topology=f"1x{hardware.devices // each}x{each}",
    ).devices


def compile_untuned(lowered: jax.stages.Lowered) -> jax.stages.Compiled:
    """Compiles a program for absent GPUs.

    On a real GPU, XLA tries several kernels for each matrix product, and passes over those that do
    not compile. Here it takes one of Triton's untried, so cuBLAS must step in if that fails.
    """
    try:
        return lowered.compile()
    except jax.errors.JaxRuntimeError as error:
        _log.info("Compiling again without Triton's products: %.100s", error)
        return lowered.compile({"xla_gpu_enable_triton_gemm": False})


def _target_config(hardware: Hardware) -> str:
    """Describes a GPU as the text of XLA's `GpuTargetConfigProto`."""
    kind, gpu = hardware.kind, hardware.kind.gpu
    assert gpu
    units, threads, shared_kib = _MULTIPROCESSORS[kind.compute_capability]
    major, minor = map(int, kind.compute_capability.split("."))
    reserved_kib = 1 if major >= 8 else 0  # CUDA keeps this much of each block's shared memory.
    return f"""
        platform_name: "CUDA"
        device_description_str: "{kind.jax_names[0]}"
        dnn_version_info {{ major: 9 minor: 19 }}
        runtime_version {{ major: 12 minor: 9 }}
        gpu_device_info {{
            cuda_compute_capability {{ major: {major} minor: {minor} }}
            core_count: {gpu.multiprocessors}
            clock_rate_ghz: {gpu.clock_ghz}
            fpus_per_core: {units}
            device_memory_size: {hardware.memory_bytes}
            memory_bandwidth: {gpu.memory_gb_per_s * 10**9}
            l2_cache_size: {gpu.cache_mib << 20}
            shared_memory_per_core: {shared_kib << 10}
            shared_memory_per_block: {48 << 10}
            shared_memory_per_block_optin: {(shared_kib - reserved_kib) << 10}
            threads_per_core_limit: {threads}
            threads_per_block_limit: 1024
            threads_per_warp: 32
            registers_per_core_limit: 65536
            registers_per_block_limit: 65536
            block_dim_limit_x: {2**31 - 1}
            block_dim_limit_y: 65535
            block_dim_limit_z: 65535
        }}"""


class Kernel(NamedTuple):
    """A kernel is one instruction of a compiled program that runs on the device."""

    instruction: str  # This is its line of HLO.
    runs: int
    bytes_moved: int  # This is the size of its operands and results, in all its runs.


class Bound(NamedTuple):
    """A bound says how long a program takes on a GPU that always runs at its peak."""

    kernels: int  # This counts the launches.
    bytes_moved: int
    memory_s: float
    arithmetic_s: float


def bound_of(compiled: str, flops: float, kind: DeviceKind, dtype: str) -> Bound:
    """Finds the bound of one device's optimised HLO, whose products take `flops` in `dtype`."""
    assert kind.gpu
    kernels = kernels_of(compiled)
    moved = sum(kernel.bytes_moved for kernel in kernels)
    units = kind.gpu.multiprocessors * _MULTIPROCESSORS[kind.compute_capability][0]
    peak = 2 * units * 1e9 * kind.gpu.clock_ghz
    if dtype == "bfloat16":  # Without a figure for the tensor cores, only the memory sets a bound.
        peak = 1e12 * (kind.peak_tflops or math.inf)
    launches = sum(kernel.runs for kernel in kernels)
    return Bound(launches, moved, moved / (1e9 * kind.gpu.memory_gb_per_s), flops / peak)


def kernels_of(compiled: str) -> list[Kernel]:
    """Lists the kernels in optimised HLO text.

    A loop of unknown length counts once, and of several branches the largest counts. The bytes
    ignore the cache, and an operand counts whole even where only a part of it is read.
    """
    bodies = dict(re.findall(r"^(ENTRY|%?[\w.-]+) [^\n]*\{\n(.*?)^\}", compiled, re.M | re.S))

    def follow(computation: str, runs: int) -> Iterator[Kernel]:
        sizes: dict[str, int] = {}
        for parts in filter(None, map(_INSTRUCTION.match, bodies[computation].splitlines())):
            name, shape, operation, operands, rest = parts.groups()
            sizes[name] = _size_of(_SCRATCH.sub("", shape) if operation == "custom-call" else shape)
            if operation == "while":
                trips = re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)
                body = re.findall(r"body=([%\w.-]+)", rest)[0]
                yield from follow(body, runs * int(trips[1] if trips else 1))
            elif operation in ("call", "conditional"):
                called = re.findall(r"%[\w.-]+", rest.partition(", metadata=")[0])
                branches = (list(follow(one, runs)) for one in called if one in bodies)
                yield from max(branches, key=lambda one: sum(k.bytes_moved for k in one))
            elif not _FREE.fullmatch(operation):
                read = sum(sizes[one] for one in re.findall(r"%([\w.-]+)", operands))
                yield Kernel(parts[0].strip(), runs, runs * (read + sizes[name]))

    return list(follow("ENTRY", 1))


def _size_of(shape: str) -> int:
    """Returns the bytes of an HLO shape such as bf16[8,197]{1,0}, or of a tuple of shapes."""
    return sum(
        math.prod(int(side) for side in sides.split(",") if side) * int(bits or 8) // 8
        for bits, sides in re.findall(r"\b[a-z]+(\d*)\w*\[([\d,]*)\]", shape)
    )

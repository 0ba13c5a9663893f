"""Put a release of vLLM that runs on this machine's CPU into a folder, to go first on the path.

The folder gets the official wheel with its dependencies, and the CPU kernels compiled from the
release's source. Those need a CPU build of torch, so they use that of the environment that runs
this script. It needs micromamba and Debian's apt-get.

Run the result with VLLM_TARGET_DEVICE=cpu, CUDA_VISIBLE_DEVICES= and TRITON_INTERPRET=1. vLLM's
model runner needs Triton, whose CPU backend is not on PyPI. The official wheel, unlike one with
"cpu" in its version, accepts PyPI's Triton, which can interpret the kernels.
"""

import argparse
import os
import re
import subprocess
import sys
from pathlib import Path

from install_release import install, install_without_torch

# vLLM needs GCC 12.3. What a GCC after 12 builds needs a newer libstdc++ than Debian 12 has.
TOOLS = ["gxx_linux-64=12.4", "gcc_linux-64=12.4", "sysroot_linux-64=2.28", "libnuma", "cmake=3"]
# vLLM includes oneDNN's private headers, so it needs the source. Debian 12's is too old.
ONEDNN_SUITE = "trixie"
# vLLM turns off all of oneDNN but matmul and reorder. oneDNN compiles the rest all the same, which
# doubles its build time, and the linker then drops it. The lists of implementations must stay.
ONEDNN_UNUSED = re.compile(
    r"(?!.*_list$).*(conv(?!ert)|pool|normalization|lrn|prelu|resampling|softmax|shuffle|reduction"
    r"|rnn/(?!rnn_utils)|inner_product$|brgemm_inner_product|uni_(binary|eltwise)(?!_injector))"
)
# The interpreter of 3.9 fails on the kernel for structured outputs, which ends the engine.
TRITON = "triton==3.8.0"
PIP = [sys.executable, "-m", "pip", "-qq"]


def run(*command: str | Path, cwd: Path | None = None, **env: str) -> None:
    subprocess.run(command, check=True, cwd=cwd, env=os.environ | env)


def unpack(archive: Path, folder: Path) -> None:
    """The folder appears only when it is whole, since a rerun takes it as it is."""
    partial = archive.with_name("unpacking")
    partial.mkdir(exist_ok=True)
    run("tar", "-xf", archive, "-C", partial, "--strip-components=1")
    partial.rename(folder)


def fetch_vllm(version: str, folder: Path) -> None:
    # pip runs setup.py even to download. With build isolation it would fetch a CUDA torch for it.
    setup = folder.with_name("setup")
    install(setup, "setuptools-scm", "setuptools-rust")
    run(
        *(*PIP, "download", "--no-deps", "--no-binary=vllm", "--no-build-isolation"),
        *("--dest", folder.parent, f"vllm=={version}"),
        PYTHONPATH=str(setup),
        VLLM_TARGET_DEVICE="empty",
        VLLM_VERSION_OVERRIDE=version,
    )
    unpack(folder.with_name(f"vllm-{version}.tar.gz"), folder)


def fetch_onednn(folder: Path) -> None:
    """From this machine's Debian mirror, with lists of its own so that the system's stay as is."""
    apt = folder.with_name("apt")
    (apt / "lists").mkdir(parents=True, exist_ok=True)
    query = ["apt-get", "indextargets", "--no-release-info", "--format=$(REPO_URI)"]
    mirrors = subprocess.check_output(query, text=True).split()
    mirror = next(uri for uri in mirrors if uri.endswith("/debian/"))
    key = "[signed-by=/usr/share/keyrings/debian-archive-keyring.gpg]"
    (apt / "onednn.list").write_text(f"deb-src {key} {mirror} {ONEDNN_SUITE} main\n")
    places = {"Etc::SourceList": os.devnull, "Etc::SourceParts": apt, "Cache": apt}
    places["State::Lists"] = apt / "lists"
    apt_get = ["apt-get", "-qq", *(f"-oDir::{name}={place}" for name, place in places.items())]
    run(*apt_get, "update")
    run(*apt_get, "source", "--download-only", "onednn", cwd=apt)
    unpack(next(apt.glob("onednn_*.orig.tar.*")), folder)


def kernels_for_this_cpu() -> str:
    """Of vLLM's three variants, the one that it will import here."""
    flags = Path("/proc/cpuinfo").read_text().split()
    return "_C" if "avx512_bf16" in flags else "_C_AVX512" if "avx512f" in flags else "_C_AVX2"


def install_kernels(source: Path, objects: Path, target: Path) -> None:
    tools, onednn = objects.with_name("tools"), objects.with_name("onednn")
    cmake = tools / "bin/cmake"
    if not cmake.exists():
        run("micromamba", "create", "-y", "-q", "-p", tools, "-c", "conda-forge", "ninja", *TOOLS)
    if not onednn.exists():
        fetch_onednn(onednn)
    settings = {
        "CMAKE_BUILD_TYPE": "Release",
        "CMAKE_C_COMPILER": tools / "bin/x86_64-conda-linux-gnu-gcc",
        "CMAKE_CXX_COMPILER": tools / "bin/x86_64-conda-linux-gnu-g++",
        "CMAKE_MAKE_PROGRAM": tools / "bin/ninja",
        # The tests' models are tiny, so compiling takes far longer than optimizing would save.
        "CMAKE_CXX_FLAGS": f"-O1 -w -isystem {tools}/include",
        "CMAKE_CXX_FLAGS_RELEASE": "-DNDEBUG",
        # oneDNN generates its inner loops at run time, whatever it was compiled with.
        "ONEDNN_ARCH_OPT_FLAGS": "-O0 -msse4.1",
        # An assembly file of oneDNN's implies an executable stack, which glibc 2.41 will not load.
        "CMAKE_MODULE_LINKER_FLAGS": "-Wl,-z,noexecstack",
        # Installing would leave an empty entry, which the loader takes as the current folder.
        "CMAKE_SKIP_RPATH": "ON",
        "FETCHCONTENT_SOURCE_DIR_ONEDNN": onednn,
        "VLLM_PYTHON_EXECUTABLE": sys.executable,
        "VLLM_TARGET_DEVICE": "cpu",
    }
    kernels = kernels_for_this_cpu()
    # Configuring writes a header anew, after which the slowest file would be compiled again.
    if not (objects / "build.ninja").exists():
        for file in list(onednn.glob("src/cpu/**/*.cpp")):
            if ONEDNN_UNUSED.match(str(file.relative_to(onednn).with_suffix(""))):
                file.unlink()
        defines = [f"-D{name}={value}" for name, value in settings.items()]
        run(cmake, "-G", "Ninja", "-S", source, "-B", objects, *defines)
    run(cmake, "--build", objects, "--target", kernels, f"-j{len(os.sched_getaffinity(0))}")
    run(cmake, "--install", objects, "--component", kernels, "--prefix", target)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("version")
    parser.add_argument("target", type=Path)
    parser.add_argument("--build", type=Path, help="kept for reruns (default: TARGET.build)")
    arguments = parser.parse_args()
    target = arguments.target.resolve()
    build = (arguments.build or Path(f"{target}.build")).resolve()
    build.mkdir(parents=True, exist_ok=True)
    version, source = arguments.version, build / f"vllm-{arguments.version}"
    if not source.exists():
        fetch_vllm(version, source)
    install_without_torch(version, target)
    install(target, "--no-deps", TRITON)
    install_kernels(source, build / f"objects-{version}", target)


if __name__ == "__main__":
    main()

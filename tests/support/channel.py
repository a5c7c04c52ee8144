"""A small copy of conda-forge, whose packages lead to this machine's own real tools."""

import hashlib
import io
import json
import os
import platform
import tarfile
from pathlib import Path

from llamakiln.builder.conda import subdir_of
from llamakiln.machine import places
from support.lab import program

SUBDIR = subdir_of(platform.machine())
NVIDIAS = "LicenseRef-NVIDIA-End-User-License-Agreement"
_CUDA_PARTS = ("cuda-cudart-dev", "cuda-driver-dev", "cuda-nvml-dev", "libcublas-dev", "libcublas")


def _leading_to(name):
    return f'#!/bin/sh\nexec {program(name)} "$@"\n'.encode()


def add_package(channel, name, version, files=None, depends=(), licence="MIT"):
    """`files` maps each path to its bytes."""
    about = {"name": name, "version": version, "build": "0", "build_number": 0}
    about |= {"depends": list(depends), "license": licence, "subdir": SUBDIR}
    files = files or {}
    listing = [{"_path": path, "path_type": "hardlink"} for path in files]
    info = {"index": about, "paths": {"paths_version": 1, "paths": listing}}
    files = {f"info/{key}.json": json.dumps(value).encode() for key, value in info.items()} | files
    archive = channel / SUBDIR / f"{name}-{version}-0.tar.bz2"
    archive.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(archive, "w:bz2") as tar:
        for path, content in files.items():
            member = tarfile.TarInfo(path)
            member.size, member.mode = len(content), 0o755
            tar.addfile(member, io.BytesIO(content))
    index = archive.with_name("repodata.json")
    packages = json.loads(index.read_text())["packages"] if index.exists() else {}
    digest = hashlib.sha256(archive.read_bytes()).hexdigest()
    packages[archive.name] = about | {"sha256": digest, "size": archive.stat().st_size}
    index.write_text(json.dumps({"packages": packages}))
    (channel / "noarch").mkdir(exist_ok=True)
    (channel / "noarch/repodata.json").write_text('{"packages": {}}')


def add_gcc(channel, major, **more_files):
    files = {f"bin/{name}": _leading_to(name) for name in ("gcc", "g++")}
    add_package(channel, f"gxx_impl_{SUBDIR}", f"{major}.1.0", files | more_files)
    add_package(channel, f"sysroot_{SUBDIR}", "2.28")


def add_toolkit(channel, release, runtime=None, without=()):
    """`runtime` is the files of its cuda-cudart."""
    ours = {"depends": [f"cuda-version {release}.*"], "licence": NVIDIAS}
    add_package(channel, "cuda-version", release)
    add_package(channel, "cuda-cudart", f"{release}.99", runtime, **ours)
    nvcc = {"bin/nvcc": _leading_to("nvcc")}
    add_package(channel, "cuda-nvcc-impl", f"{release}.999", nvcc, **ours)
    for name in set(_CUDA_PARTS) - set(without):
        add_package(channel, name, f"{release}.99", **ours)


def add_helper(channel, name):
    add_package(channel, name, "1.0", {f"bin/{name}": _leading_to(name)})


def hide_installed(monkeypatch, *, toolkits=False, compilers=False):
    """From detection in this process and in the app's tasks. What is fetched later is found."""
    here = Path(__file__).parent
    folders = (here / "bare_tasks", here.parent, here.parents[1] / "scripts")
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join(map(str, folders)))
    monkeypatch.setenv("HIDDEN_TOOLS", json.dumps({"toolkits": toolkits, "compilers": compilers}))

    def only_added(search):
        return lambda _environ, added: [
            found for found in search({}, added) if any(map(found.is_relative_to, added))
        ]

    if toolkits:
        monkeypatch.setattr(places, "nvcc_candidates", only_added(places.nvcc_candidates))
    if compilers:
        monkeypatch.setattr(places, "compiler_folders", only_added(places.compiler_folders))

"""Taking an existing llama-server into the store, with its recipe as CMake recorded it."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable
from datetime import UTC, datetime
from pathlib import Path

from llamakiln.cuda import elf, loader
from llamakiln.cuda.architectures import Architecture, merged, parse_architectures
from llamakiln.cuda.binaries import Binary, head_of, is_nvidia_library
from llamakiln.findings import BadInput, Fix, KilnError, Refused
from llamakiln.llamacpp import options
from llamakiln.machine.model import Compiler, Toolkit
from llamakiln.store import builds
from llamakiln.store.cmake_cache import CACHE, compiler_facts, is_on, read_cache
from llamakiln.store.evidence import contents_of, described
from llamakiln.store.manifest import (
    APP,
    SERVER,
    UPSTREAM,
    Architectures,
    Build,
    Manifest,
    Recipe,
    Revision,
    Source,
)
from llamakiln.store.model_support import architectures_of_tree, found_in_binaries
from llamakiln.toolbox.files import is_name, user_path
from llamakiln.toolbox.processes import run
from llamakiln.toolbox.staging import check_room, staging
from llamakiln.toolbox.text import listed
from llamakiln.values import Version

# Options that people choose, with llama.cpp's defaults. Only a departure is part of the recipe.
_SWITCHES = {
    "BUILD_SHARED_LIBS": True,
    "GGML_BACKEND_DL": False,
    "GGML_BLAS": False,
    "GGML_CPU_ALL_VARIANTS": False,
    "GGML_CUDA_F16": False,
    "GGML_CUDA_FA": True,
    "GGML_CUDA_FA_ALL_QUANTS": False,
    "GGML_CUDA_FORCE_CUBLAS": False,
    "GGML_CUDA_FORCE_MMQ": False,
    "GGML_CUDA_GRAPHS": True,
    "GGML_CUDA_NO_PEER_COPY": False,
    "GGML_CUDA_NO_VMM": False,
    "GGML_LTO": False,
    "GGML_NATIVE": True,
    "GGML_OPENMP": True,
    "GGML_RPC": False,
    "GGML_STATIC": False,
    "GGML_VULKAN": False,
    "LLAMA_LLGUIDANCE": False,
}
_TEXTS = {
    "CMAKE_BUILD_TYPE": "Release",
    "CMAKE_C_FLAGS": "",
    "CMAKE_CXX_FLAGS": "",
    "CMAKE_CUDA_FLAGS": "",
    "GGML_BLAS_VENDOR": "Generic",
    "GGML_SCHED_MAX_COPIES": "4",
}

_PROGRAM = re.compile(r"llama(-[\w-]+)?|(ggml-)?rpc-server")
_SIGN_OF_THE_APP = b"<command> --help' for command-specific usage"
_APP_COMMANDS = {SERVER: "serve", "llama-fit-params": "fit-params"}
_INSTALLERS_PLACES = (".local/bin/llama", ".llama-app/llama")
_PACKAGE_ROOTS = ("/usr", "/bin", "/nix", "/gnu", "/snap", "/var/lib/flatpak", "/home/linuxbrew")
_VERSION = re.compile(r"version: (?:(\d+) \((\w+)\)|\S+ \(build (\d+), commit (\w+)\))")


def recipe_from_cache(folder: Path, cache: dict[str, str], evidence: Manifest) -> Recipe:
    is_cuda = is_on(cache.get("GGML_CUDA"))
    programs = (Path(name).name for name in evidence.files)
    return Recipe(
        source=Source(location=cache.get("CMAKE_HOME_DIRECTORY") or UPSTREAM),
        backend="cuda" if is_cuda else "cpu",
        toolkit=_toolkit(folder, cache, evidence) if is_cuda else None,
        host_compiler=_compiler(folder, cache),
        architectures=_architectures(cache, evidence.architectures) if is_cuda else (),
        programs=tuple(name for name in programs if not name.startswith("lib") and name != APP),
        options=_options(cache),
        compress=cache.get("GGML_CUDA_COMPRESSION_MODE") != "none",
    )


def _options(cache: dict[str, str]) -> dict[str, str]:
    switches = [
        name for name in _SWITCHES if name in cache and is_on(cache[name]) != _SWITCHES[name]
    ]
    texts = [name for name in _TEXTS if cache.get(name) and cache[name] != _TEXTS[name]]
    return {name: cache[name] for name in sorted(switches + texts)}


def _architectures(cache: dict[str, str], emitted: Architectures) -> tuple[Architecture, ...]:
    """The list as given. For `native`, or none at all, only the binaries know what it meant."""
    with contextlib.suppress(KilnError):
        return parse_architectures(cache.get("CMAKE_CUDA_ARCHITECTURES", ""))
    return merged(
        Architecture(image.target, sass=image.kind == "sass", ptx=image.kind == "ptx")
        for group in emitted.containers
        for image in group.images
    )


def _version(facts: dict[str, str]) -> Version | None:
    try:
        return Version.parse(facts.get("COMPILER_VERSION", ""))
    except ValueError:
        return None


def _toolkit(folder: Path, cache: dict[str, str], evidence: Manifest) -> Toolkit | None:
    facts = compiler_facts(folder, "CUDA")
    nvcc, version = facts.get("COMPILER") or cache.get("CMAKE_CUDA_COMPILER"), _version(facts)
    if not nvcc or not version:
        return None
    return Toolkit(version=version, nvcc=Path(nvcc), library_dirs=evidence.library_dirs)


def _compiler(folder: Path, cache: dict[str, str]) -> Compiler | None:
    facts = compiler_facts(folder, "CXX")
    cxx, version = facts.get("COMPILER") or cache.get("CMAKE_CXX_COMPILER"), _version(facts)
    if not cxx or not version or facts.get("COMPILER_ID") not in ("GNU", "Clang"):
        return None
    family = "gcc" if facts["COMPILER_ID"] == "GNU" else "clang"
    cc = compiler_facts(folder, "C").get("COMPILER") or cache.get("CMAKE_C_COMPILER") or cxx
    return Compiler(family=family, version=version, cc=Path(cc), cxx=Path(cxx))


def adopt(path: Path, name: str | None = None) -> Build:
    """Copy a build of the user's own, with its libraries. Refer to a package's where it is."""
    server = find_server(path)
    name = builds.check_new_name(name) if name is not None else name_for(server)
    outline = Manifest(name=name, created=datetime.now(UTC), origin="adopted", adopted_from=server)
    build_folder = _build_folder(server.resolve())
    is_script = not head_of(server).startswith(elf.MAGIC)
    with staging(builds.builds_dir()) as folder:
        (folder / "bin").mkdir()
        is_packaged = not build_folder and _is_packaged(server.resolve())
        if is_script or (is_packaged and not is_app(server)):  # `llama update` overwrites itself
            manifest = _refer(outline, server, folder)
        else:
            manifest = _copy(outline, server.resolve(), build_folder, folder)
        manifest = manifest.replace(links=contents_of(folder)[1])
        return builds.publish(folder, _with_version(Build(path=folder, manifest=manifest)))


def find_server(path: Path) -> Path:
    """The llama-server that a path means: itself, one in a folder, or a name on PATH."""
    if not path.exists() and len(path.parts) == 1 and (on_path := shutil.which(path)):
        path = Path(on_path)
    path = user_path(path)
    if not path.exists():
        raise BadInput("file-missing", f"There is nothing at {path}.", "Check the path.")
    fix = f"Name a {SERVER}, llama.cpp's own {APP}, or the build folder that holds one."
    if path.is_dir():
        folders = ("", "bin", "build/bin")
        places = (path / folder / name for name in (SERVER, APP) for folder in folders)
        server = next((place for place in places if place.is_file()), None)
        if not server:
            raise BadInput("file-missing", f"There is no {SERVER} in {path}.", fix)
        path = server
    is_program = head_of(path).startswith((elf.MAGIC, b"#!")) and ".so" not in path.suffixes
    is_named = "server" in (path.name + path.resolve().name).lower()
    if not (is_program and is_named) and not is_app(path):
        raise BadInput("file-unsupported", f"{path} is not a {SERVER}.", fix)
    return path


def is_app(program: Path) -> bool:
    """Other projects also have a program named llama."""
    if not head_of(program).startswith(elf.MAGIC) or "server" in program.resolve().name:
        return False
    with contextlib.suppress(elf.Damaged), program.open("rb") as file:
        return elf.Elf(file).mentions(_SIGN_OF_THE_APP)
    return False


def installed_servers() -> list[Path]:
    """Those on PATH and where llama.cpp's installer puts its own, less any that was adopted."""
    on_path = filter(None, map(shutil.which, (SERVER, APP)))
    places = [*map(Path, on_path), *(Path.home() / place for place in _INSTALLERS_PLACES)]
    places = [one for one in places if builds.builds_dir() not in one.resolve().parents]
    servers = [one for one in places if one.name == SERVER and not adopted_from(one)]
    apps = list(filter(is_app, places))  # the installer makes two copies of one
    return servers if any(map(adopted_from, apps)) else [*servers, *apps[:1]]


def only_installed() -> Path:
    found = installed_servers()
    if len(found) == 1:
        return found[0]
    message = f"No {SERVER} or {APP} is installed that has not been adopted."
    message = f"There are {listed(found)}." if found else message
    raise BadInput("usage", message, Fix.by("adopt", "Name the one to adopt."))


def adopted_from(program: Path) -> Build | None:
    """The build that this program became, unless the program has changed since."""
    for build in builds.list_builds()[0] if program.exists() else ():
        origin, made = build.manifest.adopted_from, build.manifest.created.timestamp()
        if origin and origin.resolve() == program.resolve() and program.stat().st_ctime < made:
            return build
    return None


def name_for(server: Path) -> str:
    if is_app(server) and not _build_folder(server.resolve()):
        return builds.free_name("llama-app")
    telling = (part for part in server.parent.parts[::-1] if part not in ("bin", "build"))
    return builds.free_name(next(filter(is_name, telling), "adopted"))


def _build_folder(server: Path) -> Path | None:
    return next((folder for folder in server.parents[:2] if (folder / CACHE).is_file()), None)


def _is_packaged(server: Path) -> bool:
    prefix = server.parent.parent
    return (
        any(server.is_relative_to(root) for root in _PACKAGE_ROOTS)
        or (prefix / "conda-meta").is_dir()
        or not {"Cellar", "site-packages"}.isdisjoint(server.parts)
    )


def _programs(server: Path) -> dict[str, Path]:
    if is_app(server):
        return {APP: server}
    beside = (path for path in sorted(server.parent.iterdir()) if _PROGRAM.fullmatch(path.name))
    programs = {path.name: path for path in beside if head_of(path).startswith(elf.MAGIC)}
    return programs | {SERVER: server}


def _users_library_path() -> list[Path]:
    return loader.split_path(os.environ.get("LD_LIBRARY_PATH", ""))


def _refer(outline: Manifest, server: Path, folder: Path) -> Manifest:
    for name, program in _programs(server).items():
        (folder / "bin" / name).symlink_to(program)
    is_elf = head_of(server).startswith(elf.MAGIC)
    loaded = loader.load_program(server, _users_library_path()).binaries if is_elf else []
    own = [server, *(one.path for one in loaded[1:] if loader.is_ggml_family(one.path.name))]
    outline = outline.replace(
        origin="referenced", referenced_server=server, library_dirs=_toolkit_folders(loaded)
    )
    return described(outline, {str(user_path(path)): path for path in own}, {})


def _copy(outline: Manifest, server: Path, build_folder: Path | None, folder: Path) -> Manifest:
    own, others = _own_binaries(server, build_folder or server.parent)
    check_room(folder, sum(one.path.stat().st_size for one in own.values()), "Adopting it")
    for name, binary in own.items():
        _copy_binary(binary, folder / "bin" / name, {one.path.parent for one in own.values()})
    cache = read_cache(build_folder) if build_folder else {}
    outline = outline.replace(library_dirs=_toolkit_folders(others))
    scripts = _write_commands(folder / "bin") if SERVER not in own else ()
    files = {f"bin/{name}": folder / "bin" / name for name in sorted((*own, *scripts))}
    manifest = described(outline, files, cache)
    if not build_folder or not cache:
        return manifest
    recipe = recipe_from_cache(build_folder, cache, manifest)
    # The tree may have changed since it was built, so only the binaries' word is kept.
    in_tree = architectures_of_tree(Path(recipe.source.location))
    return manifest.replace(
        recipe=recipe,
        architectures=manifest.architectures.replace(asked=recipe.architectures),
        model_architectures=found_in_binaries(files.values(), in_tree) if in_tree else None,
    )


def _write_commands(folder: Path) -> Iterable[str]:
    """Scripts with the usual programs' names, so that a launch or an export can start those."""
    for name, command in _APP_COMMANDS.items():
        (folder / name).write_text(f'#!/bin/sh\nexec "${{0%/*}}/{APP}" {command} "$@"\n')
        (folder / name).chmod(0o755)
    return _APP_COMMANDS


def _own_binaries(server: Path, home: Path) -> tuple[dict[str, Binary], list[Binary]]:
    """What to copy, by the name that each copy needs, and the libraries that stay outside."""
    own: dict[str, Binary] = {}
    others: list[Binary] = []
    for name, program in _programs(server).items():
        loaded = loader.load_program(program, [server.parent, *_users_library_path()])
        lost = [library for library in loaded.missing if loader.is_ggml_family(library)]
        if program == server and loaded.unreadable:
            raise BadInput.of(loaded.unreadable)
        if program == server and lost:
            message = f"{server} needs {lost[0]}, which is neither beside it nor on its path."
            raise Refused("library-missing", message, "Finish that build, then adopt it.")
        if lost:
            continue
        own[name] = loaded.binaries[0]
        for library in loaded.binaries[1:]:
            # What it reaches through $ORIGIN/../lib would be out of the copy's reach.
            inside = library.path.is_relative_to(home) or ".." in library.path.parts
            if inside or loader.is_ggml_family(library.path.name):
                own[library.path.name] = library
            else:
                others.append(library)
    return own, others


def _copy_binary(binary: Binary, copy: Path, originals: set[Path]) -> None:
    """The copy looks for libraries beside itself, and never again where the originals are."""
    shutil.copyfile(binary.path, copy)
    copy.chmod(0o755)
    old, offset = binary.linkage.search_path, binary.linkage.search_path_offset
    if offset is None:
        return
    left = {folder.resolve() for folder in originals}
    absolute = (one for one in loader.split_path(old) if one.is_absolute() and one.name != "stubs")
    outside = [str(folder) for folder in absolute if folder.resolve() not in left]
    # The string is overwritten in place, so it can only shrink. Launches also set the path.
    choices = (":".join(["$ORIGIN", *outside]), "$ORIGIN", "")
    new = next(one for one in map(os.fsencode, choices) if len(one) <= len(os.fsencode(old)))
    with copy.open("r+b") as file:
        file.seek(offset)
        file.write(new + b"\0")


def _toolkit_folders(libraries: Iterable[Binary]) -> tuple[Path, ...]:
    found = (user_path(one.path.parent) for one in libraries if is_nvidia_library(one.path.name))
    system = loader.system_folders()
    outside = (folder for folder in dict.fromkeys(found) if folder not in system)
    return tuple(folder for folder in outside if not (folder / loader.DRIVER_LIBRARY).exists())


def _with_version(build: Build) -> Manifest:
    """A program that cannot start here is still adopted: verify says why it cannot."""
    manifest = build.manifest
    if (build.server.resolve().parent.parent / "conda-meta").is_dir():
        return manifest  # conda-forge's builds report their packaging's commit, not llama.cpp's
    answer = run([build.server, options.VERSION.flag], timeout=30, env=build.environment())
    said = _VERSION.search(answer.output)
    commit = said and (said[2] or said[4])
    if not said or not commit or not re.fullmatch(r"[0-9a-f]{7,40}", commit):
        return manifest
    number = int(said[1] or said[3])
    return manifest.replace(revision=Revision(commit=commit, number=number if number > 1 else None))


def adoption_message(build: Build) -> str:
    if build.manifest.referenced_server:
        return f"Adopted {build.name}. It refers to {build.server}, which must stay where it is."
    return f"Adopted {build.name}: a copy with its libraries, which no longer needs the original."

"""Finds the programs that the sandbox runs, and installs the missing ones from conda-forge."""

import asyncio
import hashlib
import platform
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from platformdirs import user_cache_path

from materializer.errors import MaterializerError


def find_program(name: str, *specs: str) -> Path:
    """Return the program called `name` from PATH, else as `install_program` does."""
    found = shutil.which(name)
    return Path(found).absolute() if found else install_program(name, *specs)


def install_program(name: str, *specs: str) -> Path:
    """Return the copy of `name` in the user's cache, whatever PATH holds.

    `specs` name the conda-forge packages that provide it; the default is the package called `name`.
    The first call blocks while it downloads them, outside any running event loop, and later calls need
    no network. Processes may call this at the same time. Raises MaterializerError if it cannot install.
    """
    specs = specs or (name,)
    # A home directory can be shared by machines of different kinds.
    key = hashlib.sha256(repr((sys.platform, platform.machine(), sorted(specs))).encode()).hexdigest()
    prefix = user_cache_path("materializer") / "programs" / f"{name}-{key[:12]}"
    program = prefix / "bin" / name
    # Packages have their prefix written into them, so they cannot be staged elsewhere and renamed.
    # This file, written last, is what tells a whole install from an interrupted one.
    marker = prefix / ".complete"
    if marker.exists() and program.exists():
        return program

    try:
        import rattler  # noqa: F401
        from filelock import FileLock
    except ImportError as error:
        raise MaterializerError(
            f"found no usable {name}: put {name} on PATH, or install the `sandbox` extra "
            f"(pip install '.[sandbox]' in the checkout), which fetches {' '.join(specs)} from conda-forge"
        ) from error

    try:
        prefix.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{prefix}.lock"):
            if marker.exists() and program.exists():
                return program
            print(f"Installing {' '.join(specs)} from conda-forge into {prefix}", file=sys.stderr, flush=True)
            marker.unlink(missing_ok=True)
            if prefix.exists():
                shutil.rmtree(prefix)
            asyncio.run(_download(specs, prefix))
            if not program.exists():
                raise FileNotFoundError(f"the packages hold no bin/{name}")
            marker.touch()
    except Exception as error:  # rattler's errors share no narrower base class.
        raise MaterializerError(
            f"could not install {' '.join(specs)} from conda-forge: {' '.join(str(error).split())}\n"
            f"Check the network and that {prefix.parent} is writable, or put {name} on PATH."
        ) from error
    return program


async def _download(specs: Sequence[str], prefix: Path) -> None:
    from rattler import VirtualPackage, install, solve

    records = await solve(["conda-forge"], specs, virtual_packages=VirtualPackage.detect())
    await install(records, prefix, show_progress=False)

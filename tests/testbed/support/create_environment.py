"""Creates a conda-forge environment on a machine without conda: PREFIX PACKAGE..."""

import asyncio
import os
import sys

from rattler import VirtualPackage, install, solve


async def create(prefix: str, packages: list[str]) -> None:
    records = await solve(["conda-forge"], packages, virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=False)


asyncio.run(create(sys.argv[1], sys.argv[2:]))
# The library's threads can crash an interpreter that is shutting down.
os._exit(0)

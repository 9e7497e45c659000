"""Has hatchling build the core, and put it in the wheel. An editable install finds it in the checkout."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CoreHook(BuildHookInterface):  # type: ignore[type-arg]  # older hatchlings take other arguments
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        files = runpy.run_path(str(Path(self.root, "scripts", "build_core.py")))["build"]()
        if version != "editable":
            platform = sysconfig.get_platform().replace("-", "_")
            build_data.update(pure_python=False, tag=f"cp311-abi3-{platform}")
            build_data["artifacts"] += files

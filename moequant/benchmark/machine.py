"""What a timing must be quoted with."""

import platform
import re
from pathlib import Path
from typing import Any

import torch

from moequant.checkpoint.manifest import library_versions


def describe_machine(device: torch.device) -> dict[str, Any]:
    if device.type == "cuda":
        hardware = torch.cuda.get_device_name(device)
    else:
        threads = torch.get_num_threads()
        instructions = torch.backends.cpu.get_cpu_capability()
        hardware = f"{_cpu_name()} ({instructions}), {threads} thread{'s' * (threads > 1)}"
    return {"hardware": hardware, "versions": library_versions()}


def _cpu_name() -> str:
    file = Path("/proc/cpuinfo")
    named = re.search(r"model name\s*: (.+)", file.read_text()) if file.is_file() else None
    return named[1] if named else platform.processor() or platform.machine()

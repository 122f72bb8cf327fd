"""Running the command as several ranks on 127.0.0.1. As on separate machines, nothing kills the rest when one dies."""

import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from torch.distributed import TCPStore

from moequant import cli
from moequant.checkpoint.output import OutputFolder
from moequant.pipeline import loop as pipeline

_PROCESSES = multiprocessing.get_context("forkserver")  # torch and transformers are imported once, not by every rank
_PROCESSES.set_forkserver_preload([__name__, "tests.tiny", "transformers.models.mixtral.modeling_mixtral"])
_HANG = 300  # seconds
_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def run_ranks(commands, faults=None, overlap=False):
    """One rank for each list of arguments. faults[rank] is ("kill" or "fill", the file it happens at writing)."""
    listener = socket.create_server(("127.0.0.1", 0))  # left to itself, the store would listen on every address
    port = listener.getsockname()[1]
    store = TCPStore("127.0.0.1", port, is_master=True, master_listen_fd=listener.detach())
    with tempfile.TemporaryDirectory() as logs:
        processes = [
            _PROCESSES.Process(
                target=_rank,
                args=(rank, len(commands), store.port, command, (faults or {}).get(rank), overlap, Path(logs)),
            )
            for rank, command in enumerate(commands)
        ]
        try:
            for process in processes:
                process.start()
            for process in processes:
                process.join(_HANG)
                assert not process.is_alive(), "a rank hangs"
        finally:
            for process in filter(lambda each: each.is_alive(), processes):
                process.kill()
        return [
            subprocess.CompletedProcess(
                commands[rank], process.exitcode, *(Path(logs, f"{rank}-{stream}").read_text() for stream in (1, 2))
            )
            for rank, process in enumerate(processes)
        ]


def _rank(rank, count, port, command, fault, overlap, logs):
    for stream in (1, 2):
        os.dup2(os.open(logs / f"{rank}-{stream}", os.O_WRONLY | os.O_CREAT), stream)
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count), MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port))
    os.environ.update(TORCHELASTIC_USE_AGENT_STORE="True", GLOO_SOCKET_IFNAME=_LOOPBACK)
    torch.set_num_threads(1)
    write_tensors = OutputFolder.write_tensors

    def write_or_fail(folder, path, tensors):
        if fault and path.name.startswith(fault[1]):
            if fault[0] == "kill":
                os.kill(os.getpid(), signal.SIGKILL)
            raise OSError(28, "No space left on device")
        write_tensors(folder, path, tensors)

    OutputFolder.write_tensors = write_or_fail
    pipeline.can_overlap = lambda _: overlap
    sys.argv = ["moequant", "quantize", *map(str, command), "--device", "cpu"]
    cli.main()

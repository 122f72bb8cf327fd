"""Run generators of records in processes of their own, under a deadline."""

import multiprocessing
import time
import traceback
from multiprocessing.connection import wait


def run_jobs(jobs, seconds, at_once=1):
    """Yield the records of `jobs`, {name: (generator function, *arguments)}, as they arrive.

    A job that raises, dies or runs out of time ends with a record that has a "failure". The processes are forked,
    to spare each the import of torch, so the caller must not have touched CUDA.
    """
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + seconds
    waiting, running = list(jobs), {}
    try:
        while (waiting or running) and time.monotonic() < deadline:
            while waiting and len(running) < at_once:
                name, (receiver, sender) = waiting.pop(0), context.Pipe(duplex=False)
                process = context.Process(target=_work, args=(sender, *jobs[name]))
                process.start()
                sender.close()
                running[receiver] = name, process
            for receiver in wait(running, deadline - time.monotonic()):
                name, process = running[receiver]
                try:
                    yield {"job": name, **receiver.recv()}
                except EOFError:
                    process.join(10)
                    process.kill()
                    del running[receiver]
                    if process.exitcode:
                        yield {"job": name, "failure": f"died with status {process.exitcode}"}
    finally:
        for _, process in running.values():
            process.kill()
            process.join()
    for name in [name for name, _ in running.values()] + waiting:
        yield {"job": name, "failure": "out of time"}


def _work(sender, function, *arguments):
    try:
        for record in function(*arguments):
            sender.send(record)
    except Exception as error:
        sender.send(failure(error))


def failure(error):
    summary = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
    return {"failure": summary, "traceback": "".join(traceback.format_exception(error))}

"""Run generators of records in processes of their own, under a deadline."""

import multiprocessing
import time
import traceback
from multiprocessing.connection import wait

ALONE = "alone"  # a job that yields this goes on only when no other is running


def run_jobs(jobs, seconds, at_once=1):
    """Yield the records of `jobs`, {name: (generator function, *arguments)}, as they arrive.

    A job that raises, dies or runs out of time ends with a record that has a "failure". The processes are forked,
    to spare each the import of torch, so the caller must not have touched CUDA.
    """
    context, deadline = multiprocessing.get_context("fork"), time.monotonic() + seconds
    waiting, running, paused = list(jobs), {}, {}  # the last two by pipe: (name, process)
    try:
        while (waiting or running or paused) and time.monotonic() < deadline:
            while waiting and len(running) < at_once:
                name, (pipe, far_end) = waiting.pop(0), context.Pipe()
                process = context.Process(target=_work, args=(far_end, *jobs[name]))
                process.start()
                far_end.close()
                running[pipe] = name, process
            if not running:
                pipe = min(paused, key=lambda pipe: list(jobs).index(paused[pipe][0]))
                running[pipe] = paused.pop(pipe)
                _resume(pipe)
            for pipe in wait(running, deadline - time.monotonic()):
                name, process = running[pipe]
                try:
                    if (record := pipe.recv()) == ALONE:
                        paused[pipe] = running.pop(pipe)
                    else:
                        yield {"job": name, **record}
                except EOFError:
                    process.join(10)
                    process.kill()
                    del running[pipe]
                    if process.exitcode:
                        yield {"job": name, "failure": f"died with status {process.exitcode}"}
    finally:
        for _, process in (running | paused).values():
            process.kill()
            process.join()
    for name in [name for name, _ in (running | paused).values()] + waiting:
        yield {"job": name, "failure": "out of time"}


def _resume(pipe):
    pipe.send(ALONE)


def _work(pipe, function, *arguments):
    try:
        for record in function(*arguments):
            pipe.send(record)
            if record == ALONE:
                pipe.recv()
    except Exception as error:
        pipe.send(failure(error))


def failure(error):
    summary = f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"
    return {"failure": summary, "traceback": "".join(traceback.format_exception(error))}

"""The cost of a whole process, and keeping it."""

import json
import os
import subprocess
import sys

# A child starts with the peak memory of the process that forked it, so a small one stands between.
_MEASURE = """
import os, subprocess, sys
_, status, usage = os.wait4(subprocess.Popen(sys.argv[1:], stdout=sys.stderr).pid, 0)
print(usage.ru_utime + usage.ru_stime, usage.ru_maxrss)
sys.exit(bool(status))
"""


def timed(arguments, log):
    """CPU seconds and peak resident memory, on one thread. What the process prints goes to `log`."""
    with log.open("w") as file:
        command, environment = [sys.executable, "-c", _MEASURE, *arguments], os.environ | {"OMP_NUM_THREADS": "1"}
        ended = subprocess.run(command, stdout=subprocess.PIPE, stderr=file, env=environment)
    if ended.returncode:
        sys.exit(f"the run failed; see {log}")
    seconds, kibibytes = map(float, ended.stdout.split())
    return {"cpu_seconds": round(seconds, 1), "peak_gib": round(kibibytes / 2**20, 2)}


def keep_result(file, name, result):
    """Put it in the JSON file beside the results of other names, or with no file print it."""
    if file:
        earlier = json.loads(file.read_text()) if file.exists() else {}
        file.write_text(json.dumps(earlier | {name: result}, indent=2) + "\n")
    else:
        print(json.dumps({name: result}), flush=True)

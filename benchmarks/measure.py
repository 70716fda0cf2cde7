"""What a command costs, for the benchmarks beside this file. Needs Linux or macOS."""

import json
import subprocess
import sys
from dataclasses import dataclass

# A child starts out with its parent's peak memory, so a small process stands between.
WATCHER = """
import json, resource, subprocess, sys, time
began = time.perf_counter()
output = subprocess.run(sys.argv[1:], check=True, stdout=subprocess.PIPE, text=True).stdout
used = resource.getrusage(resource.RUSAGE_CHILDREN)
peak_mb = used.ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)
print(json.dumps([used.ru_utime + used.ru_stime, time.perf_counter() - began, peak_mb, output]))
"""


@dataclass(frozen=True)
class Cost:
    cpu_s: float
    wall_s: float
    peak_mb: float
    output: str


def fieldmark(*arguments: object) -> Cost:
    command = [sys.executable, "-c", "from fieldmark.cli import main; main()", *map(str, arguments)]
    watched = subprocess.run([sys.executable, "-c", WATCHER, *command], capture_output=True, text=True)
    if watched.returncode:
        sys.exit(watched.stderr)
    return Cost(*json.loads(watched.stdout))

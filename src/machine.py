"""What this computer gives the process."""

import os


def usable_cores() -> int:
    """A job on a cluster may use only some of the machine's."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1

"""From an archive of recordings to tables of detections."""

from .job import scan_audio
from .tables import TableOptions

__all__ = ["TableOptions", "scan_audio"]

"""From an archive of recordings to tables of detections."""

from .job import scan_audio
from .options import TableOptions
from .result import ScanResult

__all__ = ["ScanResult", "TableOptions", "scan_audio"]

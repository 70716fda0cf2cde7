"""Write a clip of audio."""

import errno
import os
import sys
from pathlib import Path

import numpy as np
import soundfile


def native_name(path: Path) -> str | bytes:
    """What to give soundfile. It cannot encode every name, and its callbacks on a file object swallow Ctrl-C."""
    return str(path) if sys.platform == "win32" else os.fsencode(path)


def write_clip(path: Path, samples: np.ndarray, rate_hz: int) -> None:
    """In the format that the suffix names."""
    try:
        soundfile.write(native_name(path), samples, rate_hz, format=path.suffix[1:])
    except soundfile.LibsndfileError as error:
        reason = f"A clip cannot be written ({error.error_string.rstrip('.')}). Is the disk full?"
        raise OSError(errno.EIO, reason, str(path)) from None

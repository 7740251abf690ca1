"""The folder in which the user's indexes, unpacked copies and downloads are kept."""

import os
from pathlib import Path

FORMAT_VERSION = 1


def cache_folder() -> Path:
    """``$MPLOADER_CACHE``, or ``mploader`` in the user's cache. Only they may write to it."""
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    folder = Path(os.environ.get("MPLOADER_CACHE") or Path(home, "mploader"), f"v{FORMAT_VERSION}")
    folder.mkdir(0o700, parents=True, exist_ok=True)
    stat = folder.stat()
    if stat.st_uid != os.getuid() or stat.st_mode & 0o022:
        raise PermissionError(f"other users can write to the cache folder {folder}")
    return folder

"""Results kept on disk, so that a baseline is scored once and an interrupted run resumes."""

import hashlib
import json
import os
import sqlite3
import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from moequant.checkpoint.reader import Checkpoint


def digest(content: Any) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=str).encode()).hexdigest()


def file_stamps(checkpoint: Checkpoint) -> list[Any]:
    """Changes whenever a file of the folder does: a copy can keep a size and an mtime, but never a ctime."""
    files = [(path.name, path.stat()) for path in sorted(checkpoint.folder.iterdir()) if path.is_file()]
    return [(name, stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for name, stat in files]


class ResultCache:
    """JSON values by key, in one SQLite file for each `identity`: all that the values depend on, beside their keys."""

    def __init__(self, identity: Any, enabled: bool = True) -> None:
        home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        self._path = home / "moequant" / "eval" / f"{digest(identity)}.sqlite" if enabled else None
        rows = self._transact(lambda database: database.execute("SELECT key, value FROM results"))
        self.values: dict[str, Any] = {key: json.loads(value) for key, value in rows}

    def update(self, values: Mapping[str, Any]) -> None:
        self.values |= values
        rows = [(key, json.dumps(value)) for key, value in values.items()]
        self._transact(lambda database: database.executemany("REPLACE INTO results VALUES (?, ?)", rows))

    def _transact(self, statement: Callable[[sqlite3.Connection], sqlite3.Cursor]) -> list[Any]:
        """A cache that cannot be used costs time, but never the run."""
        if self._path is None:
            return []
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            with closing(sqlite3.connect(self._path, timeout=60)) as database, database:
                database.execute("CREATE TABLE IF NOT EXISTS results (key TEXT PRIMARY KEY, value TEXT)")
                return statement(database).fetchall()
        except (OSError, sqlite3.Error) as error:
            warnings.warn(f"cannot use the cache {self._path} ({error}); this run will not resume", stacklevel=1)
            self._path = None
            return []

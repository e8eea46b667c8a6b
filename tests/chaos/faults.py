"""The storage faults of the chaos run."""

import collections
import contextlib
import random
import threading
from pathlib import Path

from tests.block_files import block_files, flip_a_byte, truncate, zero_the_file

DAMAGES = (flip_a_byte, truncate, zero_the_file, Path.unlink)


class Faults:
    """A context manager whose thread damages and deletes a store's files, and slows its mount."""

    def __init__(self, store, mount, seed):
        self.counts = collections.Counter()
        self._store, self._mount, self._rng = store, mount, random.Random(seed)
        self._due = threading.Semaphore(0)
        self._stopped = False
        self._thread = threading.Thread(target=self._run)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._stopped = True
        self._due.release()
        self._thread.join()
        self._mount.delay(0)

    def inject_one(self):
        """Triggers one fault. Each request calls this, so a slower machine gets no more faults."""
        self._due.release()

    def _run(self):
        while self._due.acquire() and not self._stopped:
            self._mount.delay(delay := self._rng.choices([0, 0.02, 1], [40, 8, 1])[0])
            self.counts["slowed"] += delay > 0
            damage, position = self._rng.choice(DAMAGES), self._rng.random()
            # The store may have removed the file already, and a file that was damaged before may be
            # too short to damage again.
            with contextlib.suppress(FileNotFoundError, IndexError):
                # Most files are never asked for again, so prefer those that were used lately.
                files = sorted(block_files(self._store), key=lambda path: -path.stat().st_mtime)
                damage(files[int(position * min(len(files), 120))])
                self.counts["deleted" if damage is Path.unlink else "damaged"] += 1

"""A progress bar that appears only when a job turns out to be long."""

import sys
from collections.abc import Iterable

DELAY_SECONDS = 2.0


def track_progress[T](steps: Iterable[T], description: str) -> Iterable[T]:
    """`steps`, with a bar in a terminal or notebook. `TQDM_DISABLE=1` turns it off."""
    if not ((sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules):
        return steps
    from tqdm import tqdm

    return tqdm(steps, desc=description, delay=DELAY_SECONDS, leave=False)

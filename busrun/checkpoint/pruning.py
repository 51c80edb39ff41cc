"""Which checkpoints are kept. Pure."""

import itertools
from collections.abc import Sequence

from busrun.checkpoint.lines import Kept
from busrun.checkpoint.manifest import Entry


def entries_to_keep(checkpoints: Sequence[Kept], keep: int, keep_every: int | None) -> set[Entry]:
    """They come oldest first."""
    ordinary = [each.entry for each in checkpoints if not each.after_command]
    kept = {*ordinary[-keep:], *(each.entry for each in checkpoints if each.labels)}
    kept.update([each.entry for each in checkpoints if each.is_finite][-1:])
    kept.update({each.step: each for each in ordinary if keep_every and each.step % keep_every == 0}.values())
    # A command's is the only way to the steps after it. Of several in a row, the last has all their changes.
    oldest, newest_kept = min(kept, default=None), next(iter(ordinary[-keep:]), None)
    commands = [
        (each.entry, following)
        for each, following in itertools.zip_longest(checkpoints, checkpoints[1:])
        if each.after_command and (oldest is None or each.entry >= oldest)
    ]
    kept.update(
        entry
        for entry, following in commands
        if (newest_kept is None or entry >= newest_kept) and not (following and following.after_command)
    )
    kept.update(list({entry.step: entry for entry, _ in commands}.values())[-keep:])
    return kept

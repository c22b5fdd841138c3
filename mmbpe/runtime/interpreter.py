"""Settings for an interpreter that is mmbpe's own: the command's or a worker's, never a user's."""

import gc

_ALLOCATIONS_BETWEEN_COLLECTIONS = 50_000


def collect_garbage_seldom() -> None:
    """Imports and vocabularies make many objects and few cycles, so collecting finds little."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)

"""pyarrow, on the system's allocator unless the program has already imported it or chosen one.

pyarrow's own allocator keeps the memory of a large page after it is freed, outside any budget.
"""

import os

_SETTING = "ARROW_DEFAULT_MEMORY_POOL"
_is_chosen = _SETTING in os.environ
os.environ.setdefault(_SETTING, "system")
try:
    import pyarrow as pa

    pa.default_memory_pool()  # the setting is read once, here at the latest
finally:
    if not _is_chosen:
        del os.environ[_SETTING]

__all__ = ["pa"]

"""The hot loops, compiled by mypyc: arrays in, arrays out, no files, no imports from the rest."""

from importlib.util import find_spec

if find_spec("mmbpe.kernels.native__mypyc") is None:
    # Interpreted, the kernels would be a hundred times slower, and their integers would not wrap.
    raise ImportError(
        "mmbpe's kernels are not compiled. In a checkout, run `pip install -e .`; "
        "to use an installed mmbpe, run Python from another folder."
    )

"""Makes this interpreter's environment run the checkout: `python tools/develop.py [EXTRA]`.

It installs only when pyproject.toml has changed, and compiles only when a kernel has. The kernels
are compiled in place, so all environments of one Python version share them.
"""

import hashlib
import os
import subprocess
import sys
import sysconfig
import time
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
KERNELS = ROOT / "mmbpe/kernels"
PROJECT = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
BUILD_REQUIREMENTS = tomllib.loads(PROJECT)["build-system"]["requires"]
EXTENSION = sysconfig.get_config_var("EXT_SUFFIX")
SECONDS_BETWEEN_NOTES = 15


def run(doing: str, *arguments: str, **variables: str) -> None:
    """Runs Python, and says now and then that it is still at work."""
    print(f"{doing}...", file=sys.stderr)
    start = time.monotonic()
    command = [sys.executable, *arguments]
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | variables) as process:
        while process.returncode is None:
            try:
                process.wait(SECONDS_BETWEEN_NOTES)
            except subprocess.TimeoutExpired:
                print(f"  {doing.split()[0]}: {time.monotonic() - start:.0f} s", file=sys.stderr)
    if process.returncode:
        sys.exit(f"{doing} failed. The cause is above.")


def digest(files: list[Path], *facts: str) -> str:
    contents = [(file.name, hashlib.sha256(file.read_bytes()).digest()) for file in sorted(files)]
    return hashlib.sha256(repr((contents, facts)).encode()).hexdigest()


def holds(stamp: Path, expected: str) -> bool:
    return stamp.exists() and stamp.read_text(encoding="ascii") == expected


def develop(extras: list[str]) -> None:
    stamp, wanted = Path(sys.prefix, "mmbpe.stamp"), digest([], PROJECT, str(ROOT), *extras)
    if holds(stamp, wanted):
        compile_kernels()
        return
    stamp.unlink(missing_ok=True)
    pip = "-m", "pip", "install", "--quiet", "--disable-pip-version-check"
    target = f".[{','.join(extras)}]" if extras else "."
    run("Installing mypyc, which compiles the kernels", *pip, *BUILD_REQUIREMENTS)
    with ThreadPoolExecutor(1) as beside:
        compiling = beside.submit(compile_kernels)
        # Bytecode for all of torch and its like takes minutes, and little of it is imported.
        options = "--no-compile", "--editable", target
        run("Installing mmbpe and its dependencies", *pip, *options, MMBPE_SKIP_KERNELS="1")
        compiling.result()
    stamp.write_text(wanted, encoding="ascii")


def compile_kernels() -> None:
    def compiled() -> list[Path]:
        return list(KERNELS.glob(f"*{EXTENSION}"))

    # The stamp covers the results too, since another build may replace or delete them.
    stamp = ROOT / f"build/kernels{EXTENSION}.stamp"
    sources = digest([ROOT / "setup.py", *KERNELS.glob("*.py")], *BUILD_REQUIREMENTS)
    if holds(stamp, digest(compiled(), sources)):
        return
    for file in compiled():  # that of a deleted kernel would still be imported
        file.unlink()
    doing = "Compiling the kernels (a minute or two, and not again until one changes)"
    run(doing, "setup.py", "--quiet", "build_ext", "--inplace", "--force")
    stamp.write_text(digest(compiled(), sources), encoding="ascii")


if __name__ == "__main__":
    develop(sys.argv[1:])

"""One virtual environment for each peer, and one for the checkout."""

import fcntl
import hashlib
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
OURS = "mmbpe"
ORACLE = "tokenizers 0.23"
RELEASE = "5002f48"  # the commit of the last release
_NUMPY = "numpy==2.4.6"
_READERS = (
    "pyarrow==27.0.0",
    "isal==1.9.1",
    "orjson>=3.10",
    "zstandard==0.26.0",
)  # for an encoder's input
PEERS = {
    "datasets": ["datasets==5.2.0", "transformers==5.27.1", "jinja2==3.1.6"],
    "datatrove": [
        "datatrove==0.10.1",
        "tokenizers==0.23.3",
        "pyarrow==27.0.0",
        "orjson>=3.10",
        "regex",
        "xxhash",
    ],
    "gigabpe": ["gigabpe==0.1.0"],
    "gigatoken": ["gigatoken==0.10.0", "awkward==2.15.1", _NUMPY, *_READERS],
    "ffbpe": ["ffbpe==0.1.10", _NUMPY],
    "litdata": [
        "litdata==0.2.76",
        "torch==2.13.0",
        _NUMPY,
        *("boto3", "lightning-utilities", "obstore", "requests", "tifffile"),
    ],
    "snaptokens": ["snaptokens==0.2.6", *_READERS],
    "tiktoken": ["tiktoken==0.14.0", _NUMPY],
    ORACLE: ["tokenizers==0.23.3"],
    "tokenizers 1.0": ["tokenizers==1.0.0", *_READERS],
}
# Its other dependencies are listed above: torchvision would bring gigabytes, for images alone.
_WITHOUT_DEPENDENCIES = {"litdata"}
PACKAGE_SOURCES = ["mmbpe", "pyproject.toml", "setup.py", "MANIFEST.in"]


def peer_version(peer: str) -> str:
    return PEERS[_package(peer)][0].partition("==")[2]


def _package(peer: str) -> str:
    """A name may go on, after a comma, with the way that the peer is run."""
    return peer.partition(",")[0]


def install_peer(data: Path, peer: str) -> Path:
    """The Python of an environment that holds `peer`."""
    if peer == RELEASE:
        return _install(data, peer, [str(_export(data, peer))], peer)
    name = _package(peer)
    return _install(data, name, PEERS[name], " ".join(PEERS[name]))


def install_checkout(data: Path) -> Path:
    """The Python of an environment that holds the checkout as it is now, built as for a user."""
    listed = git("ls-files", "-z", "-co", "--exclude-standard")
    digest = hashlib.sha256()
    # A build leaves files beside the source, so it gets a copy: of everything, as a user has it.
    with tempfile.TemporaryDirectory() as copy, _no_run_in_progress(data):
        for name in sorted(name for name in listed.split("\0") if (ROOT / name).is_file()):
            (Path(copy) / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, Path(copy) / name)
            if Path(name).parts[0] in PACKAGE_SOURCES:
                digest.update(name.encode() + (ROOT / name).read_bytes())
        return _install(data, OURS, [f"{copy}[s3]", "matplotlib>=3.9"], digest.hexdigest())


def git(*arguments: str) -> str:
    return subprocess.check_output(["git", *arguments], cwd=ROOT, text=True).strip()


def _export(data: Path, commit: str) -> Path:
    """A folder with the source of a commit."""
    folder = data / "sources" / commit
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            git("archive", f"--prefix={commit}/", "-o", f"{scratch}/source.zip", commit)
            shutil.unpack_archive(f"{scratch}/source.zip", scratch)
            Path(scratch, commit).rename(folder)
    return folder


@contextmanager
def _no_run_in_progress(data: Path) -> Iterator[None]:
    """Take the lock that a full run holds, so as not to replace the environment under it."""
    data.mkdir(parents=True, exist_ok=True)
    with (data / "lock").open("w") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            print("Waiting for another benchmark run.", file=sys.stderr, flush=True)
            fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _install(data: Path, tool: str, requirements: list[str], identity: str) -> Path:
    folder = data / "environments" / tool.replace(" ", "-")
    python, stamp = folder / "bin" / "python", folder / "installed"
    if not stamp.exists() or stamp.read_text() != identity:
        print(f"Installing {tool}", file=sys.stderr, flush=True)
        subprocess.run([sys.executable, "-m", "venv", "--clear", folder], check=True)
        pip: list[str | Path] = [python, "-I", "-m", "pip", "install", "-q"]
        if tool in _WITHOUT_DEPENDENCIES:
            subprocess.run([*pip, *requirements[1:]], check=True)
            requirements = ["--no-deps", requirements[0]]
        subprocess.run([*pip, *requirements], check=True)
        stamp.write_text(identity)
    return python

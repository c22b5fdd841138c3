"""Prints requirements: each dependency at its lower bound, and what the quick tests import."""

import re
import sys
import tomllib
from pathlib import Path

EXTRAS = ("gcs", "hub", "ray", "s3")  # the others would bring gigabytes of PyTorch
FOR_QUICK_TESTS = ("pytest", "pytest-xdist", "sentencepiece", "tiktoken", "tokenizers")


def pinned(requirement: str) -> str:
    """`pinned("librt>=0.17,<0.18")` gives `librt==0.17`."""
    if not (match := re.match(r"([\w-]+)>=([\w.]+)", requirement)):
        sys.exit(f"{requirement} in pyproject.toml does not begin with a lower bound.")
    return f"{match[1]}=={match[2]}"


if __name__ == "__main__":
    text = (Path(__file__).parents[1] / "pyproject.toml").read_text(encoding="utf-8")
    project = tomllib.loads(text)["project"]
    extras = project["optional-dependencies"]
    bounded = project["dependencies"] + [each for extra in EXTRAS for each in extras[extra]]
    for_tests = [each for each in extras["test"] if re.split("[<=>]", each)[0] in FOR_QUICK_TESTS]
    print(*sorted(set(map(pinned, bounded))), *for_tests, sep="\n")

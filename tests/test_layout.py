"""The rules of docs/contributing.md that keep the tree readable."""

import ast
import re
import sys
import tomllib
from collections import Counter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = {
    path.relative_to(ROOT / "mmbpe"): ast.parse(path.read_text(encoding="utf-8"))
    for path in (ROOT / "mmbpe").glob("*/**/*.py")
}


def nodes(kind):
    return [
        (path, node)
        for path, tree in MODULES.items()
        for node in ast.walk(tree)
        if isinstance(node, kind)
    ]


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name != "_replace"  # a tuple's


def test_imports_run_down_the_table_of_packages():
    manual = (ROOT / "docs/contributing.md").read_text(encoding="utf-8")
    order = re.findall(r"^\| `(\w+)/` \|", manual, re.MULTILINE)
    assert {path.parts[0] for path in MODULES} == set(order)
    upwards = [
        (str(path), node.module)
        for path, node in nodes(ast.ImportFrom)
        for package in re.findall(r"^mmbpe\.(\w+)", node.module)
        if package in order[: order.index(path.parts[0])]
    ]
    assert not upwards


def test_no_two_modules_import_each_other():
    """Imports inside functions, and those only for type checking, count too."""
    imports = set()
    for path, node in nodes(ast.ImportFrom | ast.Import):
        importer = ".".join(["mmbpe", *path.with_suffix("").parts]).removesuffix(".__init__")
        prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
        for alias in node.names:
            imported = prefix + alias.name
            is_module = (ROOT / f"{imported.replace('.', '/')}.py").is_file()
            imports.add((importer, imported if is_module else prefix[:-1] or imported))
    assert ("mmbpe.store.writer", "mmbpe.store.migration") in imports  # a lazy one
    assert sorted((a, b) for a, b in imports if a < b and (b, a) in imports) == []


def test_tests_lie_where_their_code_does():
    folders = {path.parent.name for path in (ROOT / "tests").glob("*/**/test_*.py")}
    packages = {path.parent.name for path in (ROOT / "mmbpe").glob("*/**/__init__.py")}
    assert folders - packages == {"bench"}
    assert all((ROOT / name).is_file() for name in (ROOT / "tests/quick.txt").read_text().split())


def test_no_package_uses_a_private_member_of_another():
    owners = {}
    for path, node in nodes(ast.FunctionDef | ast.Name | ast.Attribute):
        if isinstance(node, ast.FunctionDef) or isinstance(node.ctx, ast.Store):
            name = getattr(node, "name", None) or getattr(node, "id", None) or node.attr
            owners.setdefault(name, set()).add(path.parts[0])
    uses = [(path, node.attr) for path, node in nodes(ast.Attribute)]
    foreign = [
        (str(path), name)
        for path, name in uses
        if is_private(name) and name in owners and path.parts[0] not in owners[name]
    ]
    imported = [
        (str(path), alias.name)
        for path, node in nodes(ast.ImportFrom)
        for alias in node.names
        if node.module.startswith("mmbpe") and is_private(alias.name)
    ]
    assert not foreign + imported


def test_a_name_stands_for_one_class():
    names = Counter(node.name for _, node in nodes(ast.ClassDef) if not is_private(node.name))
    assert [name for name, classes in names.items() if classes > 1] == []


@pytest.mark.parametrize("folder", ["mmbpe", "tests"])
def test_every_import_is_declared(folder):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
    extras = project["optional-dependencies"]
    for_tests = ["test", *re.findall(r"\w+", extras["test"][0])[1:]]  # from "mmbpe[gcs,hub]"
    chosen = for_tests if folder == "tests" else set(extras) - {"test"}
    requirements = project["dependencies"] + [each for name in chosen for each in extras[name]]
    declared = {re.match(r"[\w-]+", each)[0].replace("-", "_") for each in requirements}
    declared.add("botocore")  # s3fs brings the version that it needs
    files = list((ROOT / folder).rglob("*.py"))
    own = {"mmbpe"}
    if folder == "tests":
        own |= {"bench", *(path.stem for path in (ROOT / folder).iterdir())}
    imported = set()
    for path in files:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom) and not node.level:
                imported.add(node.module.partition(".")[0])
    packages = {"pyyaml" if name == "yaml" else name for name in imported}
    assert packages - declared - own - sys.stdlib_module_names == set()

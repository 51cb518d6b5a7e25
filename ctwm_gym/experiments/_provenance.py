"""Versions and hashes of the code and data that determine a result."""

import ast
import hashlib
import inspect
import platform
import re
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cache
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.metadata import version
from importlib.util import find_spec, resolve_name
from pathlib import Path
from typing import Any

from ctwm_gym.io.files import get_cache_directory, hash_file, write_file

_OWN_SOURCE = "ctwm-gym source"
RESULT_DEPENDENCIES = ("ctwm-gym", _OWN_SOURCE, "gymnasium", "networkx", "numpy")
"""The packages that determine a seed's environment, its trajectory and the memory's output."""
_PACKAGES = ("ctwm-gym", "gymnasium", "networkx", "numpy", "pystemmer", "scipy")
_PRESENTATION_CODE = re.compile(
    r"cli/|experiments/(longmemeval|report)/|experiments/(comparison|conclusions|exports|frames|renderers|statistics|tables)\."
)
"""Modules that read results and cannot change them."""
_VERSIONED = ("ctwm_gym", "gymnasium")
"""Packages that are tracked by version, not by module hash."""
_LINKED_PACKAGES = ("agents", "envs", "wrappers")
"""In a clone without symbolic links, these are plain files in the package."""
_SOURCE_SUFFIXES = (".py", ".json", ".jsonl", ".npz")
_module_hashes: dict[str, tuple[object, str]] = {}


@cache
def get_package_versions() -> dict[str, str]:
    source = _hash_own_source()[:12]
    return {"python": platform.python_version(), _OWN_SOURCE: source} | {name: version(name) for name in _PACKAGES}


def _hash_own_source() -> str:
    """Parsing the package takes half a second, so the result is cached under a hash of the files' bytes."""
    package = Path(__file__).parents[1]
    roots = [package, *(package.parent / name for name in _LINKED_PACKAGES if (package / name).is_file())]
    files = [
        file
        for root in roots
        for file in sorted(root.rglob("*", recurse_symlinks=True))
        if file.suffix in _SOURCE_SUFFIXES and not _PRESENTATION_CODE.match(file.relative_to(root).as_posix())
    ]
    cache_key = hashlib.sha256(b"".join([sys.version.encode(), *map(Path.read_bytes, files)])).hexdigest()
    with suppress(OSError):
        return (get_cache_directory("source-hashes") / cache_key).read_text()
    digest = hashlib.sha256("".join(_hash_source(file, keep_docstrings=False) for file in files).encode()).hexdigest()
    with suppress(OSError):
        write_file(get_cache_directory("source-hashes") / cache_key, digest.encode())
    return digest


def hash_named_paths(names: Iterable[str], output_directory: Path | None) -> dict[str, str]:
    """Hash each file and directory, except a directory that contains the working or the output directory."""
    hashes = {}
    for name in names:
        path = Path(name).expanduser().resolve()
        if path.is_file():
            hashes[name] = hash_file(path)
        elif not any(each and each.resolve().is_relative_to(path) for each in (Path.cwd(), output_directory)):
            files = sorted(file for file in path.rglob("[!.]*") if file.is_file() and file.suffix != ".pyc")
            listing = [(file.relative_to(path).as_posix(), hash_file(file)) for file in files]
            hashes[name] = hashlib.sha256(ascii(listing).encode()).hexdigest()
    return hashes


def iter_strings(value: Any) -> Iterator[str]:
    """Yield the strings in a JSON value, except the keys."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from iter_strings(item)


def _hash_source(file: Path, *, keep_docstrings: bool = True) -> str:
    """Hash Python code without its comments and layout. A user's docstring may be a prompt, so it counts."""
    try:
        tree = ast.parse(file.read_bytes()) if file.suffix == ".py" else None
    except SyntaxError, ValueError:
        tree = None
    if tree is None:
        return hash_file(file)
    if not keep_docstrings:
        _remove_docstrings(tree)
    return hashlib.sha256(ast.dump(tree).encode(errors="replace")).hexdigest()


def _remove_docstrings(node: ast.Module | ast.ClassDef | ast.FunctionDef) -> None:
    node.body = [
        each for each in node.body if not (isinstance(each, ast.Expr) and isinstance(each.value, ast.Constant))
    ]
    for child in node.body:
        if isinstance(child, ast.ClassDef | ast.FunctionDef):
            _remove_docstrings(child)


def hash_user_code(imports: Iterable[str]) -> dict[str, str]:
    """Hash the module of each "module:Name", and every user module that it imports transitively.

    Of a script, only the named class or function is hashed, since its other lines define the grid.
    """
    hashes = {}
    files: dict[str, Path] = {}
    for text in sorted(imports):
        module, _, name = text.partition(":")
        if module == "__main__":
            hashes[text] = _hash_definition(getattr(import_module(module), name, None))
        _add_with_imports(module, files)
    return hashes | {f"module {name}": _hash_module(name, file) for name, file in files.items() if name != "__main__"}


def get_code_versions(imports: Iterable[str]) -> dict[str, str]:
    """Return the versions and hashes that must be equal in a worker and its parent process."""
    for text in imports:
        import_module(text.partition(":")[0])
    return {name: get_package_versions()[name] for name in RESULT_DEPENDENCIES} | hash_user_code(imports)


def _add_with_imports(root_module: str, files: dict[str, Path]) -> None:
    """Add `root_module` and its transitive imports to `files`, except other installed libraries."""
    package, pending = root_module.partition(".")[0], [root_module]
    while pending:
        name = pending.pop()
        top = name.partition(".")[0]
        if name in files or top in _VERSIONED or (file := _find_source_file(name)) is None:
            continue
        if top == package != "__main__" or not _is_installed(file):
            files[name] = file
            pending += [name.rpartition(".")[0] or name, *_iter_imported_names(name, file)]


def _find_source_file(name: str) -> Path | None:
    """Find the file without importing it, since an import inside a function may not have run yet."""
    if name in sys.modules:
        file = getattr(sys.modules[name], "__file__", None)
        return Path(file) if file and Path(file).is_file() else None
    top, *inner = name.split(".")
    try:
        spec = find_spec(top)
    except ValueError:
        return None
    for segment in inner:
        directories = spec and spec.submodule_search_locations
        spec = PathFinder.find_spec(segment, list(directories)) if directories else None
    return Path(spec.origin) if spec and spec.origin and spec.has_location else None


def _iter_imported_names(name: str, file: Path) -> Iterator[str]:
    """Yield each name in the file's import statements. Those that are not modules are dropped later."""
    package = name if file.stem == "__init__" else name.rpartition(".")[0]
    try:
        nodes = ast.walk(ast.parse(file.read_bytes()))
    except SyntaxError, ValueError:  # The file is a compiled extension, or is being edited.
        return
    for node in nodes:
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                module = resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))


def _is_installed(file: Path) -> bool:
    directories = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())
    return any(file.is_relative_to(directory) for directory in directories)


def _hash_module(name: str, file: Path) -> str:
    """A file may be edited while its old code still runs, so it is read once for each import or reload."""
    if name not in sys.modules:
        return _hash_source(file)
    spec = sys.modules[name].__spec__
    if name not in _module_hashes or _module_hashes[name][0] is not spec:
        _module_hashes[name] = spec, _hash_source(file)
    return _module_hashes[name][1]


def _hash_definition(definition: object) -> str:
    """Hash each member separately, since Python keeps the source of a notebook's functions but not of its classes."""
    sources = []
    members: dict[str, Any] = dict(vars(definition)) if inspect.isclass(definition) else {"": definition}
    members.pop("__firstlineno__", None)
    for member in members.values():
        with suppress(OSError, TypeError):
            sources.append(repr(member) if isinstance(member, str | int | float) else inspect.getsource(member))
    return hashlib.sha256(ascii(sources).encode()).hexdigest()

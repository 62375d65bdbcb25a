"""Tells, from its source alone, whether importing a module would only define things."""

import ast
import importlib.util
import re
import sys
from collections.abc import Iterable
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

#: Calls that a module may make while it is imported.
_HARMLESS_CALLS = re.compile(
    r"(\w+\.)*(register(_envs)?|getLogger|TypeVar|namedtuple|dataclass|field|setting|partial"
    r"|array|asarray|arange|linspace|zeros|ones|full|eye|tensor|Box|Dict|Discrete|MultiBinary"
    r"|MultiDiscrete|Text|Tuple|MappingProxyType)|re\.compile|math\.\w+"
    r"|dict|float|frozenset|int|len|list|max|min|range|set|sorted|str|sum|tuple|zip|enumerate"
)


def came_with(module: str, folder: Path) -> bool:
    """Whether its top package lies in that folder, or the folder in the package."""
    spec = _find(module.partition(".")[0], None)
    places = [*(spec.submodule_search_locations or [str(spec.origin)])] if spec else []
    paths = (Path(each).resolve() for each in places)
    return any(each.is_relative_to(folder) or folder.is_relative_to(each) for each in paths)


def only_defines(module: str, name: str | None) -> bool:
    """Whether it and its packages do, and it has the class `name`, or with None any class."""
    spec, tree, parts = None, None, module.split(".")
    for depth in range(1, len(parts) + 1):
        if (spec := _find(".".join(parts[:depth]), spec)) is None:
            return False
        if not spec.has_location or (spec.name in sys.modules and depth < len(parts)):
            continue  # a namespace package, or one that has been run already
        file = Path(str(spec.origin)).resolve()
        if file.suffix != ".py":
            return False
        try:
            tree = ast.parse(file.read_bytes())
        except (OSError, SyntaxError, ValueError):
            return False
        if not _are_inert(tree.body):
            return False
    classes = [each.name for each in (tree.body if tree else ()) if isinstance(each, ast.ClassDef)]
    return name in classes if name else bool(classes or (tree and "register" in ast.dump(tree)))


def _find(name: str, package: ModuleSpec | None) -> ModuleSpec | None:
    """Without importing its package, as `importlib.util.find_spec` would."""
    try:
        if package is None or package.name in sys.modules:
            return importlib.util.find_spec(name)
        folders = list(package.submodule_search_locations or ())
        spec = PathFinder.find_spec(name.rpartition(".")[2], folders)
    except (ImportError, ValueError):
        return None
    if spec:
        spec.name = name
    return spec


def _are_inert(nodes: Iterable[ast.AST]) -> bool:
    return all(map(_is_inert, nodes))


def _is_inert(node: ast.AST) -> bool:
    match node:
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            return _are_inert([node.args, *node.decorator_list])
        case ast.Lambda():
            return True
        case ast.If() if ast.unparse(node.test) == "__name__ == '__main__'":
            return _are_inert(node.orelse)
        case ast.Call() if not _HARMLESS_CALLS.fullmatch(ast.unparse(node.func)):
            return False
    return _are_inert(ast.iter_child_nodes(node))

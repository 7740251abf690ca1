"""Lists the objects that the user's functions, classes and modules refer to by name.

The garbage collector would give all of a function's globals, and not only those that it uses.
"""

from __future__ import annotations

import contextlib
import dis
import functools
import sys
import sysconfig
import types
from collections.abc import Iterable, Mapping

Named = list[tuple[str, object]]

# The code of these keeps neither generators nor data for the user. Their instances are searched.
CORE_LIBRARIES = frozenset({"mploader", "numpy", "torch", "torchvision", "PIL"})
_LIBRARIES = frozenset(
    "_pytest accelerate aiohttp botocore cv2 datasets fsspec h5py huggingface_hub IPython jax "  # noqa: SIM905
    "lightning lightning_fabric llvmlite matplotlib numba pandas polars pyarrow pydantic "
    "pydantic_core pytest pytorch_lightning ray requests rich scipy sklearn sympy tensorflow "
    "tokenizers tqdm transformers typing_extensions urllib3 wandb".split()
)
_RUN = ("__getitem__", "__getitems__", "__call__")
_IMPORT = dis.opmap["IMPORT_NAME"]


def is_library(name: object) -> bool:
    """Whether the module of this name is one of those, and not the user's own of the same name."""
    package = name.partition(".")[0] if isinstance(name, str) else ""
    if package in CORE_LIBRARIES:
        return True
    if package not in _LIBRARIES and package not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__dict__", {}).get("__file__")
    return not file or "-packages" in file or file.startswith(_standard_folder())


@functools.cache
def _standard_folder() -> str:
    return sysconfig.get_path("stdlib")


@functools.lru_cache(1 << 14)
def names_in(code: types.CodeType) -> tuple[tuple[str, ...], bool]:
    """Returns the globals and attributes that some code uses, and whether it imports anything."""
    inner = [names_in(each) for each in code.co_consts if type(each) is types.CodeType]
    names = dict.fromkeys([*code.co_names, *(name for some, _ in inner for name in some)])
    return tuple(names), _IMPORT in code.co_code[::2] or any(imports for _, imports in inner)


@functools.lru_cache(1 << 14)
def counters_in(code: types.CodeType) -> frozenset[str]:
    """Returns each ``name`` in a ``name.value += ...``, if this is code that the workers run."""
    *outer, name = code.co_qualname.split(".")
    if "value" not in code.co_names or (outer and outer[-1] != "<locals>" and name not in _RUN):
        return frozenset()
    steps = list(dis.get_instructions(code))
    triples = zip(steps, steps[1:], steps[2:], strict=False)
    return frozenset(a.argval for a, b, c in triples if (b.opname, c.argval) == ("COPY", "value"))


def of_function(function: types.FunctionType) -> Named:
    code, scope = function.__code__, function.__globals__
    named: Named = [(".__defaults__", function.__defaults__)]
    named += _attributes(function.__kwdefaults__ or {}) + _attributes(function.__dict__)
    for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
        with contextlib.suppress(ValueError):  # it is not yet bound
            named.append((f".{name}", cell.cell_contents))
    if is_library(scope.get("__name__")):
        return named
    names, imports = names_in(code)
    named += _attributes(scope, None if "globals" in names or "eval" in names else names)
    if imports:
        within = f"{scope.get('__package__')}."
        named += _attributes(sys.modules, [*names, *(within + name for name in names), within[:-1]])
    return _through_modules(named, names)


def _through_modules(named: Named, names: tuple[str, ...]) -> Named:
    """Replaces each module by its attributes of these ``names``, unless others may be used."""
    found, seen = [], set()
    for label, value in named:  # which grows
        if not issubclass(type(value), types.ModuleType):
            found.append((label, value))
        elif id(value) not in seen and not is_library(vars(value).get("__name__")):
            seen.add(id(value))
            used = _attributes(vars(value), names)
            named += [(label + name, each) for name, each in used]
            if not used or "getattr" in names or "vars" in names:
                found.append((label, value))
    return found


def of_module(module: types.ModuleType) -> Named:
    if is_library(vars(module).get("__name__")):
        return []
    return [each for each in _attributes(vars(module)) if not each[0].startswith(".__")]


def of_class(kind: type) -> Named:
    attributes = vars(kind)
    if is_library(attributes.get("__module__", "builtins")):
        return []
    own = [each for each in _attributes(attributes) if each[0] not in _BOOKKEEPING]
    return own + [("", base) for base in kind.__bases__]


# The interpreter's own, some of which appear when an instance is first pickled or checked.
_BOOKKEEPING = {"._abc_impl", ".__slotnames__", ".__annotations__", ".__dict__", ".__weakref__"}


def _attributes(scope: Mapping[str, object], names: Iterable[str] | None = None) -> Named:
    chosen = list(scope) if names is None else names
    return [(f".{name}", scope[name]) for name in chosen if name in scope]

"""Loads the module of the `derived_features` setting, each of whose public functions defines one feature."""

import ast
import hashlib
import inspect
import sys
import tokenize
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import lru_cache
from importlib.util import find_spec
from types import ModuleType
from typing import Any

import msgspec

from curbcast.schemas.definitions.config import DefinitionError, parse_model_names, validate_choice, validate_name
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings

MAX_DERIVED_FEATURES = 200

_MODELS_VARIABLE = "MODELS"
_FINGERPRINT_BYTES = 8


@dataclass(frozen=True, kw_only=True)
class DerivedFeatureDefinition:
    """`compute_column` maps a request batch's columns, by feature name, to one number for each request."""

    name: str
    compute_column: Callable[[Mapping[str, Any]], Any]
    # Covers the function's code, and the module's helpers and constants that it uses. Comments and layout are ignored.
    fingerprint: str
    # The models that take the feature, or None for every ETA model.
    models: tuple[str, ...] | None


def load_derived_features(settings: Settings) -> tuple[DerivedFeatureDefinition, ...]:
    """Return the features of the module `settings.derived_features`, in source order. Raises `CurbcastError`."""
    if settings.derived_features is None:
        return ()
    source = settings.derived_features_text
    if source is None:
        source = read_module_source(settings.derived_features)
    return _execute_module(settings.derived_features, source)


def read_module_source(reference: str) -> str:
    """Return the source code of `reference`: the path of a `.py` file, or the name of an importable module."""
    try:
        with tokenize.open(_find_module_path(reference)) as file:
            return file.read()
    except (OSError, SyntaxError, UnicodeDecodeError) as error:
        raise CurbcastError(f"cannot read the `derived_features` module {reference}: {error}") from None


def _find_module_path(reference: str) -> str:
    if reference.endswith(".py"):
        return reference
    try:
        spec = find_spec(reference)
    except ImportError, ValueError:
        spec = None
    if spec is None or spec.origin is None:
        raise CurbcastError(f"`derived_features` must be a `.py` file or an importable module, not {reference!r}")
    return spec.origin


@lru_cache(maxsize=4)
def _execute_module(reference: str, source: str) -> tuple[DerivedFeatureDefinition, ...]:
    """A regular import could not run a pinned `source`, nor reload an edited one."""
    module = ModuleType(f"curbcast_derived_{_compute_digest(source)}")
    module.__file__ = _find_module_path(reference)
    module.__package__ = "" if reference.endswith(".py") else reference.rpartition(".")[0]
    sys.modules[module.__name__] = module
    try:
        tree = ast.parse(source, module.__file__)
        exec(compile(tree, module.__file__, "exec"), vars(module))
    except Exception as error:
        raise CurbcastError(f"cannot import the `derived_features` module {reference}: {error!r}") from error
    try:
        return _collect_features(module, tree)
    except DefinitionError as error:
        raise CurbcastError(f"{reference}: {error}") from None


def _collect_features(module: ModuleType, tree: ast.Module) -> tuple[DerivedFeatureDefinition, ...]:
    function_names = (node.name for node in tree.body if isinstance(node, ast.FunctionDef))
    names = tuple(dict.fromkeys(name for name in function_names if not name.startswith("_")))
    if not 0 < len(names) <= MAX_DERIVED_FEATURES:
        raise DefinitionError("", f"it must define 1 to {MAX_DERIVED_FEATURES} public functions, not {len(names)}")
    try:
        models_by_name = msgspec.convert(getattr(module, _MODELS_VARIABLE, {}), dict[str, list[str]])
    except msgspec.ValidationError as error:
        raise DefinitionError(_MODELS_VARIABLE, f"must map a function's name to a list of models: {error}") from None
    for name in models_by_name:
        validate_choice(_MODELS_VARIABLE, name, names)
    statements_by_name = _index_statements(tree)
    features = []
    for name in names:
        validate_name(name, name)
        function = getattr(module, name)
        try:
            inspect.signature(function).bind({})
        except TypeError:
            rule = "a feature's function takes one argument, the columns; start a helper's name with an underscore"
            raise DefinitionError(name, rule) from None
        features.append(
            DerivedFeatureDefinition(
                name=name,
                compute_column=function,
                fingerprint=_compute_fingerprint(name, statements_by_name),
                models=parse_model_names(name, models_by_name.get(name)),
            )
        )
    return tuple(features)


def _index_statements(tree: ast.Module) -> dict[str, list[ast.stmt]]:
    """Return the top-level statements of `tree` by each global name that they bind or mutate, without docstrings."""
    statements_by_name = defaultdict(list)
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef | ast.ClassDef):
            if ast.get_docstring(statement) is not None:
                del statement.body[0]
            names = [statement.name]
        elif isinstance(statement, ast.Assign):
            names = [name for target in statement.targets for name in _list_names(target)]
        else:
            names = _list_names(statement)
        for name in dict.fromkeys(names):
            statements_by_name[name].append(statement)
    return statements_by_name


def _compute_fingerprint(function_name: str, statements_by_name: Mapping[str, list[ast.stmt]]) -> str:
    """Hash the statements on which `function_name` depends, transitively."""
    names = [function_name]
    sources = []
    for name in names:
        for statement in statements_by_name.get(name, ()):
            sources.append(ast.unparse(statement))
            names += sorted(set(_list_names(statement)).difference(names))
    return _compute_digest("\n".join(sources))


def _list_names(root: ast.AST) -> list[str]:
    return [node.id for node in ast.walk(root) if isinstance(node, ast.Name)]


def _compute_digest(text: str) -> str:
    return hashlib.blake2b(text.encode(), digest_size=_FINGERPRINT_BYTES).hexdigest()

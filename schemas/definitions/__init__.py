"""Loads the `features` file: the extra fields, sources and windowed views that a deployment declares."""

from pathlib import Path

from msgspec.structs import replace

from curbcast.schemas.definitions.derived import read_module_source
from curbcast.schemas.definitions.model import FeatureDefinitions
from curbcast.schemas.definitions.parser import parse_feature_definitions
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings


def load_feature_definitions(settings: Settings) -> FeatureDefinitions:
    """Return the definitions in the file `settings.features`, which are empty without one. Raises `CurbcastError`."""
    if settings.features is None:
        return FeatureDefinitions()
    return parse_feature_definitions(read_features_text(settings), settings.features)


def read_features_text(settings: Settings) -> str:
    """Return the pinned text of the file `settings.features`, which must be set, or else its current text."""
    assert settings.features is not None
    return _read_file(settings.features) if settings.features_text is None else settings.features_text


def pin_feature_definitions(settings: Settings) -> Settings:
    """Return `settings` with the texts of `features` and `derived_features`, so that later edits have no effect."""
    if settings.derived_features is not None and settings.derived_features_text is None:
        settings = replace(settings, derived_features_text=read_module_source(settings.derived_features))
    if settings.features is not None and settings.features_text is None:
        settings = replace(settings, features_text=_read_file(settings.features))
    load_feature_definitions(settings)
    return settings


def _read_file(path: str) -> str:
    try:
        return Path(path).read_text("utf-8-sig")
    except OSError as error:
        raise CurbcastError(f"cannot read the features file {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise CurbcastError(f"the features file {path} is not UTF-8 text") from None

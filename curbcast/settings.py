"""Loads settings from `curbcast.toml`, `CURBCAST_*` variables and command-line options, in rising precedence."""

import argparse
import os
import re
import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, get_args

import msgspec

from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import SETTING_NAMES, Settings, format_option_name

_VARIABLE_PREFIX = "CURBCAST_"
# The settings that are dictionaries, each with the name of the option and the variable prefix that set one entry.
_DICT_SETTINGS = {"kafka_options": "kafka_option", "registry_options": "registry_option"}
_PATH_SETTINGS = ("zones", "models", "mapping", "features")
# Matches `NAME=value` for the variables that Kubernetes injects for each Service in the pod's namespace. A plain
# `*_PORT` holds a URL there, so a mistyped `CURBCAST_DASHBOARD_PORT=8050` does not match.
_SERVICE_LINK_PATTERN = re.compile(
    r"\w+_(SERVICE_HOST=|SERVICE_PORT(_\w+)?=|PORT=(tcp|udp|sctp)://|PORT_\d+_(TCP|UDP|SCTP)(_PROTO|_PORT|_ADDR)?=)"
)


def add_settings_options(parser: argparse.ArgumentParser) -> None:
    """Add `--config` and one option per setting to `parser`."""
    group = parser.add_argument_group("settings (also in curbcast.toml, or as CURBCAST_* variables)")
    group.add_argument("--config", metavar="FILE", help="the settings file (default: curbcast.toml, if there is one)")
    for field in msgspec.structs.fields(Settings):
        if field.name not in SETTING_NAMES:
            continue
        description = get_args(field.type)[1].description
        if field.name in _DICT_SETTINGS:
            flag = format_option_name(_DICT_SETTINGS[field.name])
            group.add_argument(flag, dest=field.name, action="append", metavar="KEY=VALUE", help=description)
        else:
            default_text = "" if field.default is None else f" (default: {field.default})"
            group.add_argument(format_option_name(field.name), metavar="X", help=description + default_text)


def load_settings(
    options: Mapping[str, Any] | None = None, environ: Mapping[str, str] = os.environ, options_only: bool = False
) -> Settings:
    """Merge the settings file, the variables in `environ` and the parsed command-line `options`.

    With `options_only`, the file and the variables are ignored. Raises `CurbcastError` for an unknown or invalid
    setting.
    """
    options = options or {}
    values: dict[str, Any] = {}
    if not options_only:
        variables = {
            name.removeprefix(_VARIABLE_PREFIX).lower(): text
            for name, text in environ.items()
            if name.startswith(_VARIABLE_PREFIX) and not _SERVICE_LINK_PATTERN.match(f"{name}={text}")
        }
        config_variable = variables.pop("config", None)
        values = _read_settings_file(options.get("config") or config_variable)
        for name, text in variables.items():
            _apply_variable(values, name, text)
    _apply_options(values, options)
    values["is_timezone_default"] = "timezone" not in values
    try:
        return msgspec.convert(values, Settings, strict=False)
    except msgspec.ValidationError as error:
        raise CurbcastError(f"bad setting: {error}") from None


def override_settings(settings: Settings | None, overrides: Mapping[str, object]) -> Settings:
    """Return `settings`, or else those that `load_settings` finds, with `overrides`. Raises `CurbcastError`."""
    values = msgspec.structs.asdict(settings or load_settings())
    values |= {name: os.fspath(value) if isinstance(value, os.PathLike) else value for name, value in overrides.items()}
    if "timezone" in overrides:
        values["is_timezone_default"] = False
    try:
        return msgspec.convert(values, Settings)
    except msgspec.ValidationError as error:
        raise CurbcastError(f"bad setting: {error}") from None


def _apply_variable(values: dict[str, Any], name: str, text: str) -> None:
    for setting, entry_name in _DICT_SETTINGS.items():
        if name.startswith(f"{entry_name}_"):
            key = name.removeprefix(f"{entry_name}_").replace("_", ".")
            values.setdefault(setting, {})[key] = text
            return
    if name not in SETTING_NAMES:
        raise CurbcastError(f"{_VARIABLE_PREFIX}{name.upper()} is not a setting")
    if text:
        values[name] = text


def _apply_options(values: dict[str, Any], options: Mapping[str, Any]) -> None:
    for name in SETTING_NAMES:
        if name in _DICT_SETTINGS:
            for entry in options.get(name) or ():
                key, separator, text = entry.partition("=")
                if not separator:
                    # The entry may be a secret, so the message does not repeat it.
                    raise CurbcastError(f"{format_option_name(_DICT_SETTINGS[name])} takes KEY=VALUE")
                values.setdefault(name, {})[key] = text
        elif options.get(name) is not None:
            values[name] = options[name]


def _read_settings_file(explicit_path: str | None) -> dict[str, Any]:
    path = Path(explicit_path or "curbcast.toml")
    if not explicit_path and not path.exists():
        return {}
    try:
        values = tomllib.loads(path.read_text("utf-8-sig"))
    except ValueError as error:
        raise CurbcastError(f"{path} is not valid TOML: {error}") from None
    values = {name.replace("-", "_"): value for name, value in values.items()}
    for name in values:
        if name not in SETTING_NAMES:
            raise CurbcastError(f"{path}: `{name}` is not a setting")
    for name in _DICT_SETTINGS:
        if name in values:
            if not isinstance(values[name], dict):
                raise CurbcastError(f"{path}: `{name}` must be a table")
            values[name] = _flatten_table(values[name])
    for name in _PATH_SETTINGS:
        # A path is relative to the settings file. `mapping` may instead be the name of a built-in mapping.
        text = values.get(name)
        if isinstance(text, str) and "://" not in text and (name != "mapping" or (path.parent / text).exists()):
            values[name] = str(path.parent / text)
    if isinstance(module := values.get("derived_features"), str) and module.endswith(".py"):
        values["derived_features"] = str(path.parent / module)
    return values


def _flatten_table(table: Mapping[str, object], key_prefix: str = "") -> dict[str, object]:
    """Restore librdkafka's dotted names: TOML parses an unquoted `sasl.username` as nested tables."""
    flat_table: dict[str, object] = {}
    for key, value in table.items():
        if isinstance(value, dict):
            flat_table |= _flatten_table(value, f"{key_prefix}{key}.")
        else:
            flat_table[key_prefix + key] = value
    return flat_table

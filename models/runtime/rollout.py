"""Changes a task's active and shadow versions."""

from contextlib import suppress

from curbcast.models.runtime.loader import check_compatibility, create_warmed_up_model, require_model_directory
from curbcast.models.runtime.repository import ModelAliases, ModelRepository
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.predictions import FALLBACK
from curbcast.schemas.settings import Settings

_RELOAD_NOTICE = "Workers that read this directory switch within seconds."


class ModelRollout:
    """Each method validates its change first, raises `CurbcastError` if it is invalid, and returns a confirmation."""

    def __init__(self, settings: Settings, task: str) -> None:
        self._settings = settings
        self._task = task
        self._repository = ModelRepository(require_model_directory(settings), task)

    def set_shadow_version(self, reference: str) -> str:
        """Make the version `reference` the shadow; `off` removes the shadow."""
        version = None if reference == "off" else self._repository.resolve_version(reference)
        with self._repository.edit_aliases() as aliases:
            if version and version == aliases.active:
                raise CurbcastError(f"{self._format_model_id(version)} is in service already")
            self._validate_version(version, aliases)
            aliases.shadow = version
        if version is None:
            return f"{self._task} has no shadow now."
        return f"{self._format_model_id(version)} runs in shadow. {_RELOAD_NOTICE}"

    def promote_version(self, reference: str | None) -> str:
        """Make the version `reference` active. It may be `fallback`; None means the shadow version."""
        with self._repository.edit_aliases() as aliases:
            reference = reference or aliases.shadow
            if not reference:
                raise CurbcastError(f"{self._task} has no shadow; name the version to promote")
            version = None if reference == FALLBACK else self._repository.resolve_version(reference)
            self._validate_version(version, aliases)
            aliases.promote_version(version)
        return f"{self._format_model_id(version)} is in service. {_RELOAD_NOTICE}"

    def roll_back_promotion(self) -> str:
        """Make the previously active version active again."""
        with self._repository.edit_aliases() as aliases:
            if not aliases.previous_versions:
                raise CurbcastError(f"{self._task} has no promotion to undo")
            self._validate_version(aliases.previous_versions[0], aliases)
            replaced_model_id = self._format_model_id(aliases.active)
            aliases.active = aliases.previous_versions.pop(0)
            if aliases.shadow == aliases.active:
                aliases.shadow = None
        restored_model_id = self._format_model_id(aliases.active)
        return f"{restored_model_id} is in service again, replacing {replaced_model_id}. {_RELOAD_NOTICE}"

    def remove_version(self, reference: str) -> str:
        """Delete the inactive version `reference`."""
        version = self._repository.resolve_version(reference)
        self._repository.remove_version(version)
        return f"Removed {self._format_model_id(version)}."

    def _validate_version(self, version: str | None, aliases: ModelAliases) -> None:
        """Raise `CurbcastError` unless workers could load `version`."""
        if version is None:
            return
        metadata = self._repository.read_metadata(version)
        active_conditions = None
        if aliases.active:
            with suppress(CurbcastError):
                active_conditions = self._repository.read_metadata(aliases.active).conditions
        # Workers run under the active version's conditions, so those count even if this command's settings differ.
        settings = None if metadata.conditions == active_conditions else self._settings
        # Only workers need the `features` setting. One that lacks a definition keeps its model, and reports the cause.
        check_compatibility(metadata, settings, checks_definitions=False)
        create_warmed_up_model(metadata, self._repository.read_onnx_files(metadata))

    def _format_model_id(self, version: str | None) -> str:
        return f"{self._task}@{version or FALLBACK}"

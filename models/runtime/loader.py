"""Loads the deployed models, checks their compatibility, and reloads them after a rollout."""

import logging
from collections.abc import Hashable, Iterable, Mapping

import msgspec

from curbcast.features.eta.declared.selection import select_declared_features
from curbcast.models.registry import TASK_SPECS
from curbcast.models.runtime.onnx_model import BoundingBox, ModelError, ModelMetadata, OnnxModel
from curbcast.models.runtime.repository import ALIASES_FILE_NAME, METADATA_FILE_NAME, ModelAliases, ModelRepository
from curbcast.models.runtime.training_area import get_or_estimate_area
from curbcast.models.task import DeployedModels, get_enabled_task_names, get_task_class
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.settings import Settings
from curbcast.schemas.storage import Directory, StorageError, open_directory

log = logging.getLogger(__name__)

_MAX_CONDITION_LENGTH = 80

# By the name of each watched file.
type _FileSignatures = dict[str, Hashable]


class ModelLoader:
    """Loads the models of `tasks` (by default the enabled ones) from the directory `settings.models`."""

    def __init__(self, settings: Settings, tasks: Iterable[str] | None = None) -> None:
        self._settings = settings
        self._task_names = get_enabled_task_names(settings) if tasks is None else list(tasks)
        self._models_by_task = {name: DeployedModels() for name in self._task_names}
        self._directory = None if settings.models is None else open_directory(settings.models)
        self._signatures_by_task: dict[str, _FileSignatures] = {}
        # By task name: why a version that its aliases name is not being served.
        self.load_errors: dict[str, str] = {}

    def load_models(self) -> dict[str, DeployedModels]:
        """Return each task's warmed-up models, or raise `CurbcastError` if one is damaged or incompatible."""
        if self._settings.models is not None:
            directory = require_model_directory(self._settings)
            for name in self._task_names:
                repository = ModelRepository(directory, name)
                self._signatures_by_task[name] = self._read_file_signatures(repository)
                aliases = repository.read_aliases()
                active = self._get_or_load_model(repository, aliases.active)
                self._models_by_task[name] = DeployedModels(
                    active=active,
                    shadow=self._get_or_load_model(repository, aliases.shadow),
                    previous=self._load_previous_model(repository, aliases, active),
                )
        return dict(self._models_by_task)

    def reload_if_changed(self) -> dict[str, DeployedModels] | None:
        """Return each task's models if any changed, else None. Blocks while new versions load.

        A version that fails to load is recorded in `load_errors`, and the previous one keeps serving.
        """
        if self._directory is None:
            return None
        previous_models = dict(self._models_by_task)
        for name in self._task_names:
            try:
                self._reload_task(ModelRepository(self._directory, name))
            except (CurbcastError, OSError) as error:
                if isinstance(error, StorageError):
                    # The next call must retry even if no file changes.
                    self._signatures_by_task.pop(name, None)
                if self.load_errors.get(name) != str(error):
                    log.error("%s; %s continues with %s", error, name, _describe_models(self._models_by_task[name]))
                self.load_errors[name] = str(error)
        return None if self._models_by_task == previous_models else dict(self._models_by_task)

    def _reload_task(self, repository: ModelRepository) -> None:
        name = repository.task
        signatures = self._read_file_signatures(repository)
        if signatures == self._signatures_by_task.get(name):
            return
        self._signatures_by_task[name] = signatures
        previous_models = self._models_by_task[name]
        if previous_models.active and signatures.get(ALIASES_FILE_NAME) is None:
            raise CurbcastError(f"{repository.aliases_location} no longer exists")
        aliases = repository.read_aliases()
        active = self._get_or_load_model(repository, aliases.active)
        previous = self._load_previous_model(repository, aliases, active)
        shadow = None
        try:
            shadow = self._get_or_load_model(repository, aliases.shadow)
        finally:
            # A broken shadow does not block a promotion.
            self._models_by_task[name] = DeployedModels(active, shadow, previous)
            if self._models_by_task[name] != previous_models:
                log.info("%s now runs %s", name, _describe_models(self._models_by_task[name]))
        self.load_errors.pop(name, None)

    def _get_or_load_model(self, repository: ModelRepository, version: str | None) -> OnnxModel | None:
        if version is None:
            return None
        deployed_models = self._models_by_task[repository.task]
        for model in (deployed_models.active, deployed_models.shadow, deployed_models.previous):
            if model and model.metadata.version == version:
                return model
        return load_model(repository, version, self._settings)

    def _load_previous_model(
        self, repository: ModelRepository, aliases: ModelAliases, active: OnnxModel | None
    ) -> OnnxModel | None:
        """Return the version that `active` replaced, if `active` may have to wait for a view and that version loads."""
        if not (active and active.metadata.definitions and aliases.previous_versions):
            return None
        try:
            return self._get_or_load_model(repository, aliases.previous_versions[0])
        except CurbcastError as error:
            log.info("%s; it cannot stand in for %s", error, active.model_id)
            return None

    def _read_file_signatures(self, repository: ModelRepository) -> _FileSignatures:
        if repository.task in self.load_errors:
            # A copy may still be in progress, so a change to any file triggers a retry.
            return repository.directory.list_files()
        return {ALIASES_FILE_NAME: repository.directory.get_signature(ALIASES_FILE_NAME)}


def require_model_directory(settings: Settings) -> Directory:
    """Return `settings.models`, or raise `CurbcastError` if it is unset or not the top of a model directory."""
    if settings.models is None:
        raise CurbcastError("give the model directory with --models")
    directory = open_directory(settings.models)
    location = directory.get_location()
    if not directory.exists():
        raise CurbcastError(f"--models: there is no directory {location}")
    if any(map(directory.get_signature, (ALIASES_FILE_NAME, METADATA_FILE_NAME))):
        raise CurbcastError(f"--models: {location} lies inside a model directory; give the one that `train` was given")
    return directory


def load_model(repository: ModelRepository, version: str, settings: Settings) -> OnnxModel:
    """Read `version` from `repository`, check it against `settings`, and return it warmed up."""
    metadata = repository.read_metadata(version)
    check_compatibility(metadata, settings)
    metadata.area = get_or_estimate_area(metadata) or _read_directory_area(require_model_directory(settings))
    model = create_warmed_up_model(metadata, repository.read_onnx_files(metadata))
    model.bootstrap = repository.read_bootstrap(metadata)
    return model


def create_warmed_up_model(metadata: ModelMetadata, files: Mapping[str, bytes]) -> OnnxModel:
    """Return the model of `metadata` and `files` after a trial prediction, or raise `CurbcastError` if that fails."""
    task_class = get_task_class(metadata.task)
    try:
        model = OnnxModel(metadata, files)
        task_class.warm_up_model(model)
    except Exception as error:  # `parameters` comes from a file, and can be invalid in any way.
        cause = error if isinstance(error, ModelError | CurbcastError) else repr(error)
        raise CurbcastError(f"{metadata.task}@{metadata.version} cannot serve: {cause}") from None
    return model


def check_compatibility(metadata: ModelMetadata, settings: Settings | None, checks_definitions: bool = True) -> None:
    """Raise `CurbcastError` if `metadata` names a feature that is not computed, or conditions other than `settings`.

    With `settings` None, only the built-in features are checked. Their order is free, since models select them by name.
    Without `checks_definitions`, `settings` need not declare the model's declared features.
    """
    task_class = get_task_class(metadata.task)
    problems = []
    if settings is not None:
        # The JSON round trip makes the values comparable with those read from `model.json`.
        conditions = msgspec.json.decode(msgspec.json.encode(task_class.get_compatibility_settings(settings)))
        for name in sorted(conditions.keys() | metadata.conditions.keys()):
            trained_value = metadata.conditions.get(name)
            if trained_value != conditions.get(name):
                problems.append(
                    f"it was trained with `{name}` {_format_condition(trained_value)},"
                    f" and here it is {_format_condition(conditions.get(name))}"
                )
        problems += _list_definition_problems(metadata, settings) if checks_definitions else []
    problems += [
        f"its declared feature `{name}` now has the name of a built-in one"
        for name in metadata.definitions
        if name in task_class.feature_names
    ]
    required_names = [
        name for name in dict.fromkeys(metadata.features + metadata.inputs) if name not in metadata.definitions
    ]
    if unknown_names := [name for name in required_names if name not in task_class.feature_names]:
        problems.append(f"it needs features that this curbcast does not compute: {', '.join(unknown_names)}")
    if problems:
        raise CurbcastError(f"{metadata.task}@{metadata.version} is incompatible: {'; '.join(problems)}")


def _list_definition_problems(metadata: ModelMetadata, settings: Settings) -> list[str]:
    """Describe each declared feature of `metadata` that `settings` lack or define differently."""
    if not metadata.definitions:
        return []
    signatures = select_declared_features(metadata.task, settings).signatures
    problems = []
    for name, trained in metadata.definitions.items():
        if (current := signatures.get(name)) is None:
            problems.append(
                f"it needs the feature `{name}` ({trained.description}), "
                f"which neither `features` nor `derived_features` declares for {metadata.task}"
            )
        elif current.fingerprint != trained.fingerprint:
            problems.append(f"the feature `{name}` was {trained.description}, and here it is {current.description}")
    return problems


def _read_directory_area(directory: Directory) -> list[BoundingBox]:
    """Return the union of the areas of the readable versions in `directory`, which holds the models of one city."""
    area: list[BoundingBox] = []
    for task_name in TASK_SPECS:
        repository = ModelRepository(directory, task_name)
        for version in repository.list_versions():
            try:
                area += get_or_estimate_area(repository.read_metadata(version))
            except StorageError:
                raise
            except CurbcastError as error:
                log.warning("%s; its training area is ignored", error)
    return area


def _format_condition(value: object) -> str:
    text = "not set" if value is None else str(value)
    return text if len(text) <= _MAX_CONDITION_LENGTH else f"{text[:_MAX_CONDITION_LENGTH]}..."


def _describe_models(deployed_models: DeployedModels) -> str:
    active = deployed_models.active.model_id if deployed_models.active else "the fallback"
    return f"{active}, and {deployed_models.shadow.model_id} in shadow" if deployed_models.shadow else active

"""One task's subdirectory of a model directory: immutable versions, and aliases for the deployed ones."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from hashlib import sha256
from pathlib import PurePosixPath

import msgspec
from msgspec import Struct, field
from msgspec.structs import replace

from curbcast.features.bootstrap import Bootstrap
from curbcast.models.runtime.onnx_model import FORMAT_VERSION, ModelMetadata
from curbcast.schemas.errors import CurbcastError
from curbcast.schemas.storage import Directory

ALIASES_FILE_NAME = "serving.json"
METADATA_FILE_NAME = "model.json"
BOOTSTRAP_FILE_NAME = "bootstrap.msgpack"
_DIGEST_LENGTH = 6
_VERSION_PATTERN = re.compile(rf"v\d+-[0-9a-f]{{{_DIGEST_LENGTH}}}")
_MAX_ROLLBACKS = 20


class ModelAliases(Struct, kw_only=True):
    """The content of `serving.json`. A version of None stands for the fallback."""

    format_version: int = FORMAT_VERSION
    active: str | None = None
    shadow: str | None = None
    # The previously active versions that rollbacks return to, newest first.
    previous_versions: list[str | None] = field(default_factory=list, name="earlier")

    def promote_version(self, version: str | None) -> None:
        """Make `version` active, and remember the version that it replaces."""
        if version != self.active:
            self.previous_versions = [self.active, *self.previous_versions][:_MAX_ROLLBACKS]
            self.active = version
        if version == self.shadow:
            self.shadow = None


class _FormatHeader(Struct):
    format_version: int


class ModelRepository:
    """Each change takes effect with one atomic write, so readers need no lock. Writers hold the directory's lock."""

    def __init__(self, model_directory: Directory, task: str) -> None:
        self.task = task
        self.directory = model_directory.get_subdirectory(task)
        self.aliases_location = self.directory.get_location(ALIASES_FILE_NAME)

    def list_versions(self) -> list[str]:
        """Return the names of the stored versions, oldest first. A version exists once its `model.json` does."""
        names = [name.removesuffix(f"/{METADATA_FILE_NAME}") for name in self.directory.list_files()]
        versions = filter(_VERSION_PATTERN.fullmatch, names)
        return sorted(versions, key=lambda version: (_parse_version_number(version), version))

    def resolve_version(self, reference: str) -> str:
        """Return the full name of the version `reference`, which is a full name, a number or `latest`."""
        versions = self.list_versions()
        requested = reference.removeprefix(f"{self.task}@")
        if requested == "latest":
            matches = versions[-1:]
        else:
            prefix = f"v{requested.removeprefix('v')}-"
            matches = [version for version in versions if f"{version}-".startswith(prefix)]
        if len(matches) != 1:
            problem = "several versions" if matches else "no version"
            raise CurbcastError(f"{self.task} has {problem} {reference!r}; it has {', '.join(versions) or 'none yet'}")
        return matches[0]

    def read_aliases(self) -> ModelAliases:
        """Return the stored aliases, or empty ones if there is no `serving.json`."""
        content = self.directory.read_file(ALIASES_FILE_NAME)
        return ModelAliases() if content is None else _decode_json(content, ModelAliases, self.aliases_location)

    def read_metadata(self, version: str) -> ModelMetadata:
        """Return the metadata of `version`, or raise `CurbcastError` if it is missing, damaged or misplaced."""
        if not _VERSION_PATTERN.fullmatch(version):
            raise CurbcastError(f"{self.aliases_location} names {version!r}, which is not a valid version name")
        file_name = f"{version}/{METADATA_FILE_NAME}"
        metadata = _decode_json(
            self._read_required_file(file_name), ModelMetadata, self.directory.get_location(file_name)
        )
        if metadata.task != self.task or metadata.version != version:
            raise CurbcastError(f"{self.directory.get_location(version)} holds {metadata.task}@{metadata.version}")
        return metadata

    def read_onnx_files(self, metadata: ModelMetadata) -> dict[str, bytes]:
        """Return the ONNX files that `metadata` lists, or raise `CurbcastError` if a checksum differs."""
        return {
            name: self._read_verified_file(metadata.version, PurePosixPath(f"{name}.onnx").name, digest)
            for name, digest in metadata.files.items()
        }

    def read_bootstrap(self, metadata: ModelMetadata) -> Bootstrap | None:
        """Return the bootstrap state that `metadata` names, if any, or raise `CurbcastError` if it is damaged."""
        if metadata.bootstrap is None:
            return None
        content = self._read_verified_file(metadata.version, BOOTSTRAP_FILE_NAME, metadata.bootstrap)
        try:
            return msgspec.msgpack.decode(content, type=Bootstrap)
        except msgspec.DecodeError as error:
            raise CurbcastError(f"the {BOOTSTRAP_FILE_NAME} of {metadata.version} is damaged: {error}") from None

    def add_version(self, metadata: ModelMetadata, files: Mapping[str, bytes], bootstrap: bytes | None = None) -> str:
        """Atomically store `metadata`, `files` and the encoded `bootstrap` as an inactive version. Return its name."""
        metadata = replace(metadata, files={name: sha256(content).hexdigest() for name, content in files.items()})
        metadata.bootstrap = sha256(bootstrap).hexdigest() if bootstrap else None
        digest = sha256(msgspec.json.encode((metadata.files, metadata.parameters))).hexdigest()
        with self.directory.hold_write_lock(wait=True):
            version_number = max(map(_parse_version_number, self.list_versions()), default=0) + 1
            metadata.version = f"v{version_number}-{digest[:_DIGEST_LENGTH]}"
            for name, content in files.items():
                self.directory.write_file(f"{metadata.version}/{name}.onnx", content)
            if bootstrap:
                self.directory.write_file(f"{metadata.version}/{BOOTSTRAP_FILE_NAME}", bootstrap)
            self.directory.write_file(f"{metadata.version}/{METADATA_FILE_NAME}", msgspec.json.encode(metadata))
        return metadata.version

    @contextmanager
    def edit_aliases(self) -> Iterator[ModelAliases]:
        """Yield the aliases under the write lock, and store them unless the block raises."""
        with self.directory.hold_write_lock(wait=True):
            aliases = self.read_aliases()
            yield aliases
            self.directory.write_file(ALIASES_FILE_NAME, msgspec.json.format(msgspec.json.encode(aliases)) + b"\n")

    def remove_version(self, version: str) -> None:
        """Delete `version`, or raise `CurbcastError` if it is the active or the shadow version."""
        with self.edit_aliases() as aliases:
            if version in (aliases.active, aliases.shadow):
                raise CurbcastError(f"{self.task}@{version} is in service or in shadow")
            aliases.previous_versions = [previous for previous in aliases.previous_versions if previous != version]
            self.directory.delete_file(f"{version}/{METADATA_FILE_NAME}")
            self.directory.delete_subdirectory(version)

    def check_writable(self) -> None:
        """Create the task's directory, and raise if it cannot be written."""
        with self.directory.hold_write_lock(wait=True):
            pass

    def _read_verified_file(self, version: str, name: str, expected_digest: str) -> bytes:
        content = self._read_required_file(f"{version}/{name}")
        if sha256(content).hexdigest() != expected_digest:
            raise CurbcastError(
                f"{self.directory.get_location(f'{version}/{name}')} is damaged or was changed: "
                f"its checksum is not the one in {METADATA_FILE_NAME}"
            )
        return content

    def _read_required_file(self, name: str) -> bytes:
        try:
            content = self.directory.read_file(name)
        except OSError as error:
            raise CurbcastError(f"cannot read {self.directory.get_location(name)}: {error.strerror}") from None
        if content is None:
            raise CurbcastError(f"cannot read {self.directory.get_location(name)}: there is no such file")
        return content


def _parse_version_number(version: str) -> int:
    return int(version.removeprefix("v").partition("-")[0])


def _decode_json[S](content: bytes, struct_type: type[S], location: str) -> S:
    try:
        format_version = msgspec.json.decode(content, type=_FormatHeader).format_version
        if format_version != FORMAT_VERSION:
            raise CurbcastError(
                f"{location} has format version {format_version}, and this curbcast reads {FORMAT_VERSION}"
            )
        return msgspec.json.decode(content, type=struct_type)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise CurbcastError(f"{location} is damaged: {error}") from None

"""One trained version of a model: its metadata and its ONNX Runtime sessions."""

import os
from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np
import onnxruntime
from msgspec import Struct, field
from numpy.typing import NDArray

from curbcast.features.bootstrap import Bootstrap
from curbcast.schemas.definitions.model import FeatureSignature

FORMAT_VERSION = 1
# The variant of a user's own ONNX file.
CUSTOM_VARIANT = "custom"
_LOG_SEVERITY_FATAL = 4

# The south, west, north and east edge, in degrees.
type BoundingBox = tuple[float, float, float, float]


class DriftReference(Struct):
    """The distribution of one feature in the training data. The lists have a (min, max) for each day segment."""

    clip_range: tuple[float, float] = field(name="clip")
    standard_deviation: float = field(name="deviation")
    mean_ranges: list[tuple[float, float]] = field(name="usual")
    missing_fraction_ranges: list[tuple[float, float]] = field(name="missing")
    # The duration of the shortest training window that the ranges come from.
    min_window_ms: int = field(default=0, name="stretch_ms")


class ModelMetadata(Struct, kw_only=True):
    """The content of `model.json`."""

    format_version: int = FORMAT_VERSION
    task: str
    version: str
    variant: str
    # The subset of `inputs` that the model uses.
    features: list[str]
    # The settings that the model is valid under.
    conditions: dict[str, Any]
    trained_from: int
    trained_until: int
    seed: int
    options: dict[str, Any] = {}
    validation: dict[str, Any]
    # Task-specific values that belong with the weights: scales, bucket edges, vocabularies, zones.
    parameters: dict[str, Any]
    # The names of the columns that the ONNX files take, in order.
    inputs: list[str] = []
    references: dict[str, DriftReference] = {}
    # Boxes that together hold every training point. It is empty if the task has no points, and in release 0.1.0.
    area: list[BoundingBox] = []
    # The SHA-256 of each ONNX file, by its name without `.onnx`.
    files: dict[str, str] = {}
    # The SHA-256 of the bootstrap file, if the version has one.
    bootstrap: str | None = None
    # The definition of each of `inputs` that the `features` or `derived_features` setting declares.
    definitions: dict[str, FeatureSignature] = {}


class ModelError(Exception):
    """An ONNX file failed to load or run, or returned an invalid output."""


class OnnxModel:
    """A loaded model version. `files` maps each ONNX file's name, without `.onnx`, to its content."""

    def __init__(self, metadata: ModelMetadata, files: Mapping[str, bytes]) -> None:
        self.metadata = metadata
        self.parameters = metadata.parameters
        self.model_id = f"{metadata.task}@{metadata.version}"
        self.input_names = tuple(metadata.inputs)
        self.bootstrap: Bootstrap | None = None
        self._sessions = {name: create_onnx_session(content) for name, content in files.items()}
        self._constants: dict[Callable[[OnnxModel], object], object] = {}

    def get_constants[C](self, build_constants: Callable[[OnnxModel], C]) -> C:
        """Return the memoized value of `build_constants(self)`, which must be a pure module-level function.

        The loader's warm-up makes the first call, so the value is built before the model serves.
        """
        if build_constants not in self._constants:
            self._constants[build_constants] = build_constants(self)
        return cast(C, self._constants[build_constants])

    def run(self, file_name: str, inputs: Mapping[str, NDArray[Any]]) -> NDArray[Any]:
        """Run the ONNX file `file_name` on those of `inputs` that it takes, and return its first output.

        Raises `ModelError` if the run fails or an output value is not finite.
        """
        try:
            session, input_names, output_names = self._sessions[file_name]
            output: NDArray[Any] = session.run(output_names, {name: inputs[name] for name in input_names})[0]
        except Exception as error:  # ONNX Runtime's exceptions have no common base class.
            raise ModelError(f"{self.model_id}, {file_name}.onnx: {error}") from error
        # A search of the bytes is several times faster than `all` on a small batch.
        if b"\0" in np.isfinite(output).tobytes():
            raise ModelError(f"{self.model_id}, {file_name}.onnx returned a value that is not finite")
        return output


def create_onnx_session(content: bytes) -> tuple[onnxruntime.InferenceSession, list[str], list[str]]:
    """Return a single-threaded session for the ONNX file `content`, its input names, and its first output's name.

    Raises `ModelError` if `content` is not a self-contained ONNX file.
    """
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    # External weights would be read from the working directory, so a file could load here and fail in a worker.
    options.add_session_config_entry("session.model_external_initializers_file_folder_path", os.devnull)
    options.log_severity_level = _LOG_SEVERITY_FATAL
    try:
        session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
    except Exception as error:
        cause = "its weights must be inside it, not external data" if os.devnull in str(error) else error
        raise ModelError(f"not a usable ONNX file: {cause}") from error
    return session, [node.name for node in session.get_inputs()], [session.get_outputs()[0].name]

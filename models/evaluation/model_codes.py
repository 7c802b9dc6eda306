"""Model ids as fixed-size codes, which an array row can store and a kernel can compare."""

import struct

from curbcast.schemas.predictions import FALLBACK

# The first 16 bytes of a version's name, which hold a version number of up to eight digits. No code starts with 0.
type ModelCode = tuple[int, int]

_CODE_STRUCT = struct.Struct("<2q")


def encode_model_id(model_id: str) -> ModelCode:
    """Return the code of `model_id`, which is `FALLBACK` or has the form `task@version`."""
    version = model_id.rpartition("@")[2].encode()
    return _CODE_STRUCT.unpack_from(version.ljust(_CODE_STRUCT.size, b"\0"))


def decode_model_id(task_name: str, code: ModelCode) -> str:
    """Return the id of the model of the task `task_name` that has `code`."""
    version = _CODE_STRUCT.pack(*code).rstrip(b"\0").decode()
    return version if version == FALLBACK else f"{task_name}@{version}"

"""Codes for keys and categories, so that kernels handle them as numbers."""

from collections.abc import Iterable
from math import nan

import mmh3

# The key of a view of the whole city, and its code.
CITY_KEY = "*"
CITY_CODE = 0.0

_CODE_BITS = 52


def encode_category(text: str) -> float:
    """Return a hash of `text` that is the same in every process and release."""
    return float(mmh3.hash64(text.encode(), signed=False)[0] >> (64 - _CODE_BITS))


class CategoryCodes(dict[object, float]):
    """Maps a text to its code, which is computed at the first lookup. Any other value maps to NaN."""

    def __init__(self) -> None:
        super().__init__({None: nan})
        # The UTF-8 text of each code.
        self.texts: dict[float, bytes] = {CITY_CODE: CITY_KEY.encode()}
        # Codes that were looked up before this changed may no longer be in `texts`.
        self.generation = 0

    def __missing__(self, text: object) -> float:
        if type(text) is not str:
            return nan
        code = encode_category(text)
        self[text] = code
        self.texts[code] = text.encode()
        return code

    def decode_category(self, code: float) -> str | None:
        """Return the text of `code`, or None if it is NaN or unknown."""
        text = self.texts.get(code)
        return None if text is None else text.decode()

    def retain_codes(self, codes: Iterable[float]) -> None:
        """Forget every text whose code is not in `codes`."""
        self.texts = {code: self.texts[code] for code in (CITY_CODE, *codes)}
        self.clear()
        self[None] = nan
        self.generation += 1

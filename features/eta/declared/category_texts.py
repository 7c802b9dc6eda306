"""`CategoryTexts`: remembers the text of the category codes in recent requests."""

from curbcast.features.context import ProcessingContext
from curbcast.features.operator import Operator

# The texts of at least this many of the most recently used categories are kept, and of at most twice as many.
MAX_CATEGORY_TEXTS = 100_000


class CategoryTexts(Operator):
    """Only the feature log, explanations and derived features need a text. Nothing here is checkpointed."""

    name = "category-texts"

    def __init__(self, context: ProcessingContext) -> None:
        super().__init__(context)
        self._texts: dict[float, str] = {}
        self._older_texts: dict[float, str] = {}

    def add_text(self, code: float, text: str) -> None:
        self._texts[code] = text
        if len(self._texts) >= MAX_CATEGORY_TEXTS:
            self._older_texts = self._texts
            self._texts = {}

    def get_text(self, code: float) -> str:
        """Return the text of `code`, or "#" and the code if that was evicted."""
        return self._texts.get(code) or self._older_texts.get(code) or f"#{code:.0f}"

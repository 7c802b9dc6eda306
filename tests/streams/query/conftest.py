import pytest

from curbcast.demo.scenario import DEMO_MODELS_DIRECTORY
from curbcast.models.runtime.loader import ModelLoader
from curbcast.schemas.settings import Settings


@pytest.fixture(scope="package")
def demo_models():
    settings = Settings(models=str(DEMO_MODELS_DIRECTORY), predict="pickup-eta,delivery-eta,trip-eta")
    return {name: models for name, models in ModelLoader(settings).load_models().items() if models.active}

"""Prints the validation scores and the status of a newly stored model version."""

from curbcast.models.runtime.loader import require_model_directory
from curbcast.offline.release import BASELINE_DISPLAY_NAMES, Release
from curbcast.schemas.settings import Settings
from curbcast.terminal.tables import format_number, print_table


def print_release(release: Release, settings: Settings) -> None:
    """Print `release`, with the next command for the model directory of `settings`."""
    metadata = release.metadata
    validation = metadata.validation
    print(f"Validation ({'higher' if validation['higher_is_better'] else 'lower'} is better):")
    rows = [
        [BASELINE_DISPLAY_NAMES.get(name, name), format_number(score)] for name, score in validation["scores"].items()
    ]
    print_table(["", validation["measure"]], rows)
    for name, value in validation["figures"].items():
        if isinstance(value, dict):
            value = ", ".join(f"{key} {format_number(item)}" for key, item in value.items())
        print(f"{name}: {format_number(value)}")
    print(f"\nSaved {release.location}.", *release.notes, sep="\n")
    model_id = f"{metadata.task}@{metadata.version}"
    arguments = f"{metadata.task} {metadata.version} --models {require_model_directory(settings).get_location()}"
    if release.status == "active":
        print(f"{model_id} is in service.")
    elif release.status == "shadow":
        print(f"{model_id} is not in service, and runs in shadow.\nTo activate it: curbcast models promote {arguments}")
    else:
        print(f"{model_id} is not in service.\nTo run it as a shadow: curbcast models shadow {arguments}")

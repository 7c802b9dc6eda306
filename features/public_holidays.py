"""The public holidays and weekend days of a place, from the `holidays` package and the tz database."""

from functools import cache
from importlib.resources import files

import holidays

from curbcast.schemas.errors import CurbcastError


@cache
def load_holidays(timezone: str, region: str | None) -> holidays.HolidayBase:
    """Return the holidays of the ISO 3166 code `region`, or else of the tz database's place for `timezone`.

    A time zone without a country, such as UTC, has none, and its weekend is Saturday and Sunday. Raises `CurbcastError`
    for an unknown `region`.
    """
    if region is None:
        return _load_timezone_holidays(timezone)
    country, _, subdivision = region.upper().partition("-")
    try:
        return holidays.country_holidays(country, subdiv=subdivision or None)
    except NotImplementedError as error:
        raise CurbcastError(f"`region` takes an ISO 3166 code such as DE or DE-BY, not {region!r}: {error}") from None


def _load_timezone_holidays(timezone: str) -> holidays.HolidayBase:
    places = {name: (country, " ".join(comment)) for country, _, name, *comment in _read_tz_records("zone.tab")}
    if timezone not in places:
        # A deprecated name, such as US/Central, is a link (a record "L target name") to the current name.
        links = (fields for record_type, *fields in _read_tz_records("tzdata.zi") if record_type == "L")
        timezone = next((target for target, name in links if name == timezone), timezone)
    try:
        country, comment = places[timezone]
        national_holidays = holidays.country_holidays(country)
    except KeyError, NotImplementedError:
        return holidays.HolidayBase()
    # The comment names a subdivision if the time zone lies within it, as in "Queensland (most areas)".
    subdivision = national_holidays.subdivisions_aliases.get(comment.partition(" (")[0])
    return holidays.country_holidays(country, subdiv=subdivision) if subdivision else national_holidays


def _read_tz_records(file_name: str) -> list[list[str]]:
    lines = (files("tzdata") / "zoneinfo" / file_name).read_text("utf-8").splitlines()
    return [line.split() for line in lines if line and not line.startswith("#")]

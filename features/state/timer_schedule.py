"""The ticks of the watermark, at which event-time timers fire."""

from curbcast.schemas.settings import MINUTE, SECOND, Settings


def get_tick_interval_ms(settings: Settings) -> int:
    """Return the longest whole number of seconds that divides a minute and does not exceed `settings.refresh`."""
    refresh_ms = settings.refresh_ms or MINUTE
    return next(ms for ms in range(MINUTE, 0, -SECOND) if MINUTE % ms == 0 and ms <= refresh_ms)

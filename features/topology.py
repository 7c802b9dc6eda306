"""`Topology`: the subscribers of each stream, in the order that `Stage` states."""

from abc import ABCMeta
from bisect import insort
from operator import attrgetter
from typing import cast

from curbcast.features.listeners import (
    BroadcastListener,
    ErasureListener,
    Listener,
    OdCountsListener,
    OnlineStoreListener,
    OrderChangeListener,
    OrderOutputListener,
    OrderStateListener,
    PingListener,
    ReportListener,
    RestoreListener,
    RideChangeListener,
    RideCompletionListener,
    RideOutputListener,
    RideRequestListener,
    SeedListener,
    SourceListener,
    WatermarkListener,
    WriteBackListener,
)

_get_subscription_order = attrgetter("stage", "name")
_EVENT_INTERFACES = (
    OdCountsListener,
    OrderChangeListener,
    OrderOutputListener,
    OrderStateListener,
    PingListener,
    ReportListener,
    RideChangeListener,
    RideCompletionListener,
    RideOutputListener,
    RideRequestListener,
    SourceListener,
)


class Topology:
    """The lists are updated in place, so a processor can keep a reference to one before anything subscribes."""

    def __init__(self) -> None:
        # While True, a new listener is subscribed only to restores and erasures, and `get_listener` never returns it.
        self.disables_new_listeners = False
        # Set by each subscription. The event dispatcher clears it.
        self.has_new_listeners = False
        self._listeners_by_name: dict[str, Listener] = {}
        self.order_state_listeners: list[OrderStateListener] = []
        self.order_change_listeners: list[OrderChangeListener] = []
        self.order_output_listeners: list[OrderOutputListener] = []
        self.ride_request_listeners: list[RideRequestListener] = []
        self.ride_completion_listeners: list[RideCompletionListener] = []
        self.ride_change_listeners: list[RideChangeListener] = []
        self.ride_output_listeners: list[RideOutputListener] = []
        self.report_listeners: list[ReportListener] = []
        self.source_listeners: list[SourceListener] = []
        self.od_counts_listeners: list[OdCountsListener] = []
        self.ping_listeners: list[PingListener] = []
        self.watermark_listeners: list[WatermarkListener] = []
        self.broadcast_listeners: list[BroadcastListener] = []
        self.restore_listeners: list[RestoreListener] = []
        self.write_back_listeners: list[WriteBackListener] = []
        self.online_store_listeners: list[OnlineStoreListener] = []
        self.erasure_listeners: list[ErasureListener] = []
        self.seed_listeners: list[SeedListener] = []

    def get_listener(self, name: str) -> Listener | None:
        """Return the subscriber called `name`, or None if there is none."""
        return self._listeners_by_name.get(name)

    def couples_rides(self) -> bool:
        """Return whether `Listener.couples_rides` is true for any listener of input events."""
        listeners = self._listeners_by_name.values()
        return any(listener.couples_rides() for listener in listeners if isinstance(listener, _EVENT_INTERFACES))

    def subscribe_listener(self, listener: Listener) -> None:
        """Subscribe `listener` to the stream of each interface that it inherits.

        Raise `ValueError` if its name is taken, and `TypeError` if it has a method of an interface that it does not
        inherit, since that method would never be called.
        """
        if listener.name in self._listeners_by_name:
            raise ValueError(f"a listener named {listener.name!r} is already subscribed")
        _subscribe_to_stream(listener, RestoreListener, self.restore_listeners)
        _subscribe_to_stream(listener, ErasureListener, self.erasure_listeners)
        if self.disables_new_listeners:
            return
        self._listeners_by_name[listener.name] = listener
        self.has_new_listeners = True
        _subscribe_to_stream(listener, OrderStateListener, self.order_state_listeners)
        _subscribe_to_stream(listener, OrderChangeListener, self.order_change_listeners)
        _subscribe_to_stream(listener, OrderOutputListener, self.order_output_listeners)
        _subscribe_to_stream(listener, RideRequestListener, self.ride_request_listeners)
        _subscribe_to_stream(listener, RideCompletionListener, self.ride_completion_listeners)
        _subscribe_to_stream(listener, RideChangeListener, self.ride_change_listeners)
        _subscribe_to_stream(listener, RideOutputListener, self.ride_output_listeners)
        _subscribe_to_stream(listener, ReportListener, self.report_listeners)
        _subscribe_to_stream(listener, SourceListener, self.source_listeners)
        _subscribe_to_stream(listener, OdCountsListener, self.od_counts_listeners)
        _subscribe_to_stream(listener, PingListener, self.ping_listeners)
        _subscribe_to_stream(listener, WatermarkListener, self.watermark_listeners)
        _subscribe_to_stream(listener, BroadcastListener, self.broadcast_listeners)
        _subscribe_to_stream(listener, WriteBackListener, self.write_back_listeners)
        _subscribe_to_stream(listener, OnlineStoreListener, self.online_store_listeners)
        _subscribe_to_stream(listener, SeedListener, self.seed_listeners)


def _subscribe_to_stream[T: Listener](listener: Listener, interface: ABCMeta, subscribers: list[T]) -> None:
    if isinstance(listener, interface):
        insort(subscribers, cast("T", listener), key=_get_subscription_order)
        return
    for method_name in interface.__abstractmethods__:
        if hasattr(listener, method_name):
            raise TypeError(f"{type(listener).__name__} has {method_name}, but does not inherit {interface.__name__}")

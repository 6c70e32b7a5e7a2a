"""The part of a session that every target has."""

from hybridcheck_reference.events import Event


class EventQueue:
    def __init__(self) -> None:
        self.events: list[Event] = []

    def take_events(self) -> list[Event]:
        taken, self.events = self.events, []
        return taken

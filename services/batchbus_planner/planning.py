"""Rounds a command's requests up to the site's allocation."""

from msgspec.structs import replace

from batchbus.faults import OnFault, fault_in_words
from batchbus.messages.events import Alter, Command, Failed, Submitted, check_storable_command
from batchbus.model.catalog import Catalog
from batchbus.model.normalise import normalise_request


def catalog_needed(command: Command) -> int:
    """The version that the command was admitted under. An older catalog must not normalise it."""
    return command.catalog if isinstance(command, Submitted | Alter) else 0


def plan_command(command: Command, catalog: Catalog, on_fault: OnFault) -> Command:
    """A fault costs this command, and leaves the planner as it was."""
    try:
        planned = normalise_command(command, catalog)
        if planned != command:
            check_storable_command(planned)
    except Exception as error:
        fate = "has its jobs held" if isinstance(command, Submitted) else "was refused"
        on_fault("command", f"a command of {command.origin.user} {fate}", error)
        return Failed.of(command, fault_in_words(error))
    return planned


def normalise_command(command: Command, catalog: Catalog) -> Command:
    if isinstance(command, Submitted):
        requests = [
            normalise_request(request, catalog.allocation_for(request.queue)) for request in command.bundle.requests
        ]
        return replace(command, bundle=replace(command.bundle, requests=requests))
    if isinstance(command, Alter):
        return replace(
            command, request=normalise_request(command.request, catalog.allocation_for(command.request.queue))
        )
    return command

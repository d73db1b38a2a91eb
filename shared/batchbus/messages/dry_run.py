"""What a router and the planner tell each other for a reservation's dry run, which is stored nowhere."""

import msgspec

from batchbus.messages.events import Failed, Proposal, Reserve

SUBJECT = "batchbus.dryrun"
REQUESTS = msgspec.msgpack.Decoder(Reserve)
REPLIES: msgspec.msgpack.Decoder[Proposal | Failed] = msgspec.msgpack.Decoder(Proposal | Failed)

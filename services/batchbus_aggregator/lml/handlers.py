"""Answers the verb lml, a page at a time."""

import asyncio
import secrets

from batchbus import limits
from batchbus.lml.markup import document
from batchbus.lml.sheets import pack
from batchbus.messages.api.lml import LmlPage, LmlQuery
from batchbus.refusal import Code, Refused
from batchbus.service.rpc import Caller, Handler
from batchbus_aggregator.follower import Follower
from batchbus_aggregator.lml.jobs import JobRows
from batchbus_aggregator.lml.raw import snapshot

_SNAPSHOT_SECONDS = 60
_MOST_SNAPSHOTS = 8
_PAGE_BYTES = limits.REPLY_BYTES - 1024


class LmlHandlers:
    def __init__(self, follower: Follower) -> None:
        self._follower = follower
        self._own_lml = f"lml.{secrets.token_hex(8)}"
        self._jobs = JobRows()
        self._snapshots: dict[str, str] = {}

    def handlers(self) -> dict[str, Handler]:
        return dict.fromkeys(("lml", self._own_lml), self._lml)

    async def _lml(self, caller: Caller, query: LmlQuery) -> LmlPage:
        """The pages of one document come from one snapshot, which this replica keeps for a while."""
        name = query.snapshot or secrets.token_hex(8)
        text = self._snapshots.get(name) if query.snapshot else await self._take(query)
        if text is None:
            raise Refused(Code.STALE, "that LML snapshot has expired", "start again from the first page")
        # A character is at most four bytes, escaped or not, and packed text has only plain ones.
        end = query.offset + _PAGE_BYTES // (4 if text.startswith("<") else 1)
        if end < len(text) and not query.snapshot:
            self._snapshots[name] = text
            asyncio.get_running_loop().call_later(_SNAPSHOT_SECONDS, self._snapshots.pop, name, None)
            if len(self._snapshots) > _MOST_SNAPSHOTS:
                del self._snapshots[next(iter(self._snapshots))]
        more = LmlQuery(snapshot=name, offset=end) if end < len(text) else None
        return LmlPage(text[query.offset : end], self._own_lml, more)

    async def _take(self, query: LmlQuery) -> str:
        rows = snapshot(await self._follower.current(), self._jobs, query.accounts)
        # The rest needs no picture, so other reads go on meanwhile.
        return await asyncio.to_thread(lambda: pack(rows.text()) if query.packed else "".join(document(rows.sheets())))

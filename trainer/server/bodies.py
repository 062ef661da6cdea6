"""Reads requests' bodies, so that clients that stall keep no other client out."""

import asyncio

from starlette.requests import ClientDisconnect, Request

from features.runtime.sizes import size_text
from trainer.config.sections.serving import ServeSpec
from trainer.server.requests import Refusal

MOST_ARRIVING = 512
"""Well under the server's connections, and under the usual limit of 1,024 open files."""


class BodyReader:
    """When too many bodies or bytes are still arriving, the oldest body is given up. A new one is always read."""

    def __init__(self, limits: ServeSpec) -> None:
        self.limits, self._held_bytes = limits, 0
        self.arriving: dict[asyncio.Timeout, int] = {}
        """Each unfinished body's deadline and its bytes so far, the oldest first."""

    async def read(self, request: Request) -> bytes:
        body, most = bytearray(), self.limits.max_body
        deadline = asyncio.timeout(self.limits.timeout_seconds)
        try:
            async with deadline:
                self.arriving[deadline] = 0
                self._make_room()
                async for piece in request.stream():
                    if len(body) + len(piece) > most:
                        raise Refusal(413, f"The body is over {size_text(most)} (serve.max_body). Send fewer rows.")
                    body += piece
                    if deadline in self.arriving:
                        self.arriving[deadline] += len(piece)
                        self._held_bytes += len(piece)
                        self._make_room()
        except (TimeoutError, ClientDisconnect):
            raise Refusal(
                408, "The body did not arrive within serve.timeout_seconds, or before newer requests needed its place."
            ) from None
        finally:
            self._held_bytes -= self.arriving.pop(deadline, 0)
        return bytes(body)

    def _make_room(self) -> None:
        while len(self.arriving) > MOST_ARRIVING or self._held_bytes > self.limits.max_requests * self.limits.max_body:
            oldest = next(iter(self.arriving))
            self._held_bytes -= self.arriving.pop(oldest)
            if not oldest.expired():
                oldest.reschedule(asyncio.get_running_loop().time())

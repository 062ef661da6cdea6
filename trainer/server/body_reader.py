"""Reads request bodies within limits on time and memory, so that stalled clients cannot shut others out."""

import asyncio

from starlette.requests import ClientDisconnect, Request

from features.runtime.sizes import size_text
from trainer.config.sections.serving import ServeSpec
from trainer.server.errors import RequestError

MAX_UNFINISHED_BODIES = 512
"""This is well under the server's limit on connections, and under the usual limit of 1,024 open files."""


class BodyReader:
    """Reads bodies. If too many bodies or bytes are in progress, the oldest body is dropped in favour of a new one."""

    def __init__(self, limits: ServeSpec) -> None:
        self.limits = limits
        self._buffered_bytes = 0
        self.unfinished: dict[asyncio.Timeout, int] = {}
        """Each unfinished body's deadline and its bytes so far, the oldest first."""

    async def read(self, request: Request) -> bytes:
        """Returns the whole body. Raises a 413 if it is too large, and a 408 if it is too slow."""
        body = bytearray()
        max_body = self.limits.max_body
        deadline = asyncio.timeout(self.limits.timeout_seconds)
        try:
            async with deadline:
                self.unfinished[deadline] = 0
                self._evict_oldest()
                async for chunk in request.stream():
                    if len(body) + len(chunk) > max_body:
                        detail = f"The body is over {size_text(max_body)} (serve.max_body). Send fewer rows."
                        raise RequestError(413, detail)
                    body += chunk
                    if deadline in self.unfinished:
                        self.unfinished[deadline] += len(chunk)
                        self._buffered_bytes += len(chunk)
                        self._evict_oldest()
        except (TimeoutError, ClientDisconnect):
            raise RequestError(
                408, "The body did not arrive within serve.timeout_seconds, or before newer requests needed its place."
            ) from None
        finally:
            self._buffered_bytes -= self.unfinished.pop(deadline, 0)
        return bytes(body)

    def _evict_oldest(self) -> None:
        """Makes the oldest bodies time out at once, until the rest are within the limits."""
        max_bytes = self.limits.max_requests * self.limits.max_body
        while len(self.unfinished) > MAX_UNFINISHED_BODIES or self._buffered_bytes > max_bytes:
            oldest = next(iter(self.unfinished))
            self._buffered_bytes -= self.unfinished.pop(oldest)
            if not oldest.expired():
                oldest.reschedule(asyncio.get_running_loop().time())

"""An HTTP request as it arrives: its head, and its body within the size limit."""

import zlib
from urllib.parse import parse_qsl

from shepherd_svc.chat.errors import ChatError, Fault, bad_request
from shepherd_svc.config.values import Size

# Takes gzip and zlib streams alike.
_EITHER_WRAPPER = 32 + zlib.MAX_WBITS


class Request:
    def __init__(
        self, method: bytes, target: bytes, headers: dict[bytes, bytes], limit: Size
    ) -> None:
        self.method = method
        self.target = target
        # By lower-case name, with repeats joined by commas.
        self.headers = headers
        self.keep_alive = self.http_1_0 = self.complete = False
        self.chunks: list[bytes] = []
        self.size = 0
        # Why the body can't be had. It is raised to whoever asks for it.
        self.problem: ChatError | None = None
        self._limit = limit
        self._inflater = None
        if int(headers.get(b"content-length", 0)) > limit:  # the parser has checked its form
            self.problem = self._too_large()
        elif (encoding := headers.get(b"content-encoding", b"identity").lower()) != b"identity":
            self._inflater = zlib.decompressobj(_EITHER_WRAPPER)
            if encoding not in (b"gzip", b"deflate"):
                message = "Content-Encoding must be gzip or deflate, or be left out."
                self.problem = ChatError(Fault.BAD_REQUEST, message, status=415)

    def query(self) -> list[tuple[str, str]]:
        return parse_qsl(self.target.partition(b"?")[2].decode(errors="replace"))

    def take(self, chunk: bytes) -> None:
        if self.problem is None:
            self.size += len(chunk)
            self.chunks.append(chunk)
            if self.size > self._limit:
                self.problem, self.chunks = self._too_large(), []

    def body(self) -> bytes:
        """Decompresses only now, when the key has been checked."""
        if self.problem:
            raise self.problem
        body, self.chunks = b"".join(self.chunks), []
        if self._inflater is None:
            return body
        try:
            body = self._inflater.decompress(body, self._limit + 1)
        except zlib.error:
            raise bad_request("The request body does not match its Content-Encoding.") from None
        if len(body) > self._limit:
            raise self._too_large()
        return body

    def _too_large(self) -> ChatError:
        message = f"The request body is over {self._limit} (max_request_size)."
        return ChatError(Fault.BAD_REQUEST, message, status=413)

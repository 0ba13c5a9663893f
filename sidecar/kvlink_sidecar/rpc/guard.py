"""Stands before a server's services: decodes what arrives, and answers and counts refusals.

Left to gRPC, a message that is junk or too large would fail where no counter sees it.
"""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any, TypeVar
from urllib.parse import unquote

import grpc
from google.protobuf.message import DecodeError

from kvlink_proto.v1.refusal_pb2 import RefusalCause
from kvlink_sidecar.errors import RefusalError
from kvlink_sidecar.observe.refusals import Refusals
from kvlink_sidecar.rpc.local_users import CallerGone, LocalUsers
from kvlink_sidecar.text import printable
from kvlink_sidecar.tls.callers import Callers

Context = grpc.aio.ServicerContext[Any, Any]
_Message = TypeVar("_Message")

# The connector takes FAILED_PRECONDITION, the default here, as a refusal that it should report.
_CODES = {
    RefusalCause.REFUSAL_CAUSE_CLUSTER: grpc.StatusCode.PERMISSION_DENIED,
    RefusalCause.REFUSAL_CAUSE_JUNK: grpc.StatusCode.INVALID_ARGUMENT,
    RefusalCause.REFUSAL_CAUSE_MESSAGE_SIZE: grpc.StatusCode.RESOURCE_EXHAUSTED,
    RefusalCause.REFUSAL_CAUSE_USER: grpc.StatusCode.UNAUTHENTICATED,
}


def decode(parse: Callable[[bytes], _Message], data: bytes | None, limit: int) -> _Message:
    if data and len(data) > limit:
        raise RefusalError(
            RefusalCause.REFUSAL_CAUSE_MESSAGE_SIZE,
            f"a message has {len(data)} bytes, and the limit is {limit}",
        )
    try:
        return parse(data or b"")
    except DecodeError:
        raise RefusalError(RefusalCause.REFUSAL_CAUSE_JUNK, "a message cannot be decoded") from None


class Guard(grpc.aio.ServerInterceptor):
    def __init__(
        self,
        refusals: Refusals,
        limit: int,
        callers: Callers | None = None,
        users: LocalUsers | None = None,
    ) -> None:
        self._users = users
        self._callers = callers
        self._refusals = refusals
        self._limit = limit

    async def intercept_service(
        self,
        continuation: Callable[[grpc.HandlerCallDetails], Awaitable[Any]],
        handler_call_details: grpc.HandlerCallDetails,
    ) -> Any:
        handler = await continuation(handler_call_details)
        if handler is None or not handler_call_details.method.startswith("/kvlink_proto."):
            return handler  # For None, gRPC answers UNIMPLEMENTED.

        def request(data: bytes | None) -> Any:
            return decode(handler.request_deserializer, data, self._limit)

        async def unary(data: bytes, context: Context) -> Any:
            async with self._refusing(context):
                return await handler.unary_unary(request(data), context)

        async def streaming(given: Any, context: Context) -> None:
            async with self._refusing(context):
                if handler.request_streaming:
                    replies = handler.stream_stream((request(d) async for d in given), context)
                else:
                    replies = handler.unary_stream(request(given), context)
                async with aclosing(replies):
                    async for reply in replies:
                        try:
                            await context.write(reply)
                        except grpc.aio.InternalError:  # The caller has left in mid-reply.
                            return

        return handler._replace(
            request_deserializer=None,
            unary_unary=handler.unary_unary and unary,
            unary_stream=handler.unary_stream and streaming,
            stream_stream=handler.stream_stream and streaming,
        )

    @asynccontextmanager
    async def _refusing(self, context: Context) -> AsyncIterator[None]:
        if self._callers:
            self._callers.on_call(context.peer())
        try:
            if self._users:
                await self._users.admit(context.peer())
            yield
        except CallerGone:  # Not counted, as a sidecar that exits in mid-call does this.
            await context.abort(grpc.StatusCode.UNAVAILABLE, "the connection has closed")
        except RefusalError as refusal:
            # Without its port, so that the log sees a repeat as one.
            kind, _, host = unquote(context.peer()).rpartition(":")[0].partition(":")
            caller = host if kind.startswith("ip") else "a local process"
            self._refusals.note(refusal.cause, f"of {caller}: {refusal}")
            code = _CODES.get(refusal.cause, grpc.StatusCode.FAILED_PRECONDITION)
            await context.abort(code, printable(refusal.reason))

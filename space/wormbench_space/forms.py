"""Request parsing with size limits, and the visitor's identity."""

import re
import shutil
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import anyio
from fastapi import HTTPException, Request, Response
from starlette.datastructures import FormData, UploadFile
from starlette.formparsers import FormParser, MultiPartException, MultiPartParser
from starlette.requests import ClientDisconnect

from wormbench_space import limits

# A cross-site frame, as on the Hub, accepts only the first. Plain HTTP accepts only the second.
VISITOR_COOKIES = {
    "wormbench_frame_visitor": "SameSite=None; Secure; Partitioned",
    "wormbench_visitor": "SameSite=Lax",
}


def require_same_origin(request: Request) -> None:
    if request.headers.get("sec-fetch-site", "same-origin") != "same-origin":
        raise HTTPException(403, "Use this server's own page.")


def require_file_size(size_bytes: int, max_bytes: int) -> None:
    if size_bytes > max_bytes:
        raise HTTPException(413, f"The file is over the limit of {max_bytes >> 20} MB.")


@asynccontextmanager
async def parse_upload_form(request: Request, max_bytes: int) -> AsyncIterator[FormData]:
    """Yield a multipart form with at most one file, of at most `max_bytes`."""

    async def stream_body() -> AsyncGenerator[bytes, None]:
        received_bytes = 0
        async for chunk in request.stream():
            received_bytes += len(chunk)
            require_file_size(received_bytes - limits.MAX_FORM_BYTES, max_bytes)
            yield chunk

    if "content-type" not in request.headers:
        raise HTTPException(400, "Send the file as multipart/form-data.")
    try:
        with anyio.fail_after(60 * limits.UPLOAD_TIMEOUT_MINUTES):
            form = await MultiPartParser(request.headers, stream_body(), max_files=1).parse()
    except (TimeoutError, ClientDisconnect):
        raise HTTPException(408, "The upload was interrupted. Send the file again.") from None
    except (MultiPartException, ValueError):
        raise HTTPException(400, "Send one file, as multipart/form-data.") from None
    try:
        yield form
    finally:
        await form.close()


async def save_file(file: UploadFile, path: Path) -> None:
    with path.open("wb") as output:
        await anyio.to_thread.run_sync(shutil.copyfileobj, file.file, output, 1 << 20)


async def parse_text_form(request: Request) -> dict[str, str]:
    async def stream_body() -> AsyncGenerator[bytes, None]:
        received_bytes = 0
        async for chunk in request.stream():
            received_bytes += len(chunk)
            if received_bytes > limits.MAX_FORM_BYTES:
                raise HTTPException(413, f"The form is over {limits.MAX_FORM_BYTES} bytes.")
            yield chunk

    form = await FormParser(request.headers, stream_body()).parse()
    return {name: str(value) for name, value in form.items()}


def get_visitor_id(request: Request) -> str | None:
    """Return the browser's random id. Gradio allows CORS, so other origins' scripts get None."""
    is_same_origin = request.headers.get("sec-fetch-site") == "same-origin"
    if request.headers.get("sec-fetch-mode") == "cors" and not is_same_origin:
        return None
    values = (request.cookies.get(name, "") for name in VISITOR_COOKIES)
    return next((value for value in values if re.fullmatch("[0-9a-f]{32}", value)), None)


def set_visitor_id(response: Response, visitor_id: str) -> None:
    for name, attributes in VISITOR_COOKIES.items():
        response.headers.append("Set-Cookie", f"{name}={visitor_id}; HttpOnly; {attributes}")


def get_signed_in_user(request: Request) -> str | None:
    user_info = request.scope.get("session", {}).get("oauth_info", {}).get("userinfo", {})
    return user_info.get("preferred_username")

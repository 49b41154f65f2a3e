"""A data holder behind HTTP. FastAPI and uvicorn load only when one is served."""

import asyncio
import hmac
import ipaddress
import socket
import threading
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from privtune.checks import whole
from privtune.errors import BudgetExhausted, InputError, PrivtuneError, extra
from privtune.feedback.holder import DataHolder
from privtune.feedback.messages import MESSAGE_FORMAT, Request, reply_to


class Server:
    """A running service at `url`. Leaving its `with` block stops it."""

    def __init__(self, server: Any, listener: socket.socket, url: str, holder: DataHolder, ledger: Path) -> None:
        self.url, self._server, self._holder, self._ledger = url, server, holder, ledger
        self._stopped = threading.Event()
        threading.Thread(target=self._run, args=[listener], daemon=True).start()
        while not server.started:
            if self._stopped.wait(0.01):
                raise PrivtuneError("The service did not start. See the error above.")

    def _run(self, listener: socket.socket) -> None:
        try:
            with listener:
                self._server.run([listener])
        finally:
            self._stopped.set()

    def wait(self) -> None:
        """Serve until Ctrl+C, or until another thread calls `close`."""
        with suppress(KeyboardInterrupt):
            self._stopped.wait()

    def close(self) -> None:
        """Finish the requests in hand, and stop."""
        self._server.should_exit = True
        self._stopped.wait()
        self._holder.save(self._ledger)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def serve(
    holder: DataHolder,
    *,
    ledger: str | Path,
    token: str,
    port: int = 0,
    host: str = "127.0.0.1",
    certificate: str | Path | None = None,
    key: str | Path | None = None,
    max_bytes: int = 2**26,
) -> Server:
    """Answer whoever has `token`, from a thread of this process. Each charge is in `ledger` before its answer leaves.

    port: 0 takes any free one.
    host: any address but loopback needs `certificate` and its `key`, as PEM files.
    max_bytes: the largest request to accept.
    """
    uvicorn = extra("uvicorn", "service")
    if certificate is None and not is_loopback(host):
        raise InputError(
            f"On '{host}' the token and the scores would cross the network unencrypted. Pass certificate= and key= "
            "for TLS, or keep to 127.0.0.1."
        )
    ledger = Path(ledger).resolve()
    app = _application(holder, ledger, bearer(token).encode(), whole("max_bytes", max_bytes))
    config = uvicorn.Config(
        app, ssl_certfile=certificate, ssl_keyfile=key, log_config=None, access_log=False, timeout_graceful_shutdown=10
    )
    try:
        config.load()
    except OSError as error:
        raise InputError(
            f"Cannot load the TLS certificate: {error}. Give certificate= and key= as PEM files."
        ) from None
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, whole("port", port, 0)), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(f"Cannot listen on {host}, port {port}: {error}. Choose another, or port=0.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or each reply waits 40 ms for an acknowledgement
    try:
        with holder.account(ledger):
            holder.save(ledger)
    except BaseException:
        listener.close()
        raise
    address = f"[{host}]" if ":" in host else host
    url = f"{'https' if certificate else 'http'}://{address}:{listener.getsockname()[1]}"
    return Server(uvicorn.Server(config), listener, url, holder, ledger)


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def bearer(token: Any) -> str:
    """The Authorization header for `token`. White space around it, as from a file, is dropped."""
    if not (isinstance(token, str) and (token := token.strip()) and token.isascii() and token.isprintable()):
        raise InputError("The token must be printable ASCII text. Make one with secrets.token_urlsafe().")
    return f"Bearer {token}"


def _application(holder: DataHolder, ledger: Path, authorization: bytes, max_bytes: int) -> Any:
    fastapi = extra("fastapi", "service")
    app = fastapi.FastAPI(openapi_url=None)

    def refusal(status: int, error: PrivtuneError) -> Any:
        return fastapi.responses.JSONResponse({"error": type(error).__name__, "message": str(error)}, status)

    def status() -> Any:
        with holder.account(ledger):
            return fastapi.responses.JSONResponse({"format": MESSAGE_FORMAT, "max_bytes": max_bytes} | holder.status())

    def scores(body: bytes) -> Any:
        request = Request.decode(body, "The request")
        if request.id is None:
            raise InputError("The request has no id and no fingerprint. Send it with pt.RemoteHolder.")
        try:
            return fastapi.Response(reply_to(request, holder.respond(request, ledger)), media_type="application/json")
        except BudgetExhausted as error:
            return refusal(429, error)

    async def endpoint(request: Any) -> Any:
        if not hmac.compare_digest(request.headers.get("authorization", "").encode("latin-1"), authorization):
            return refusal(401, InputError("The holder refused the token. Ask it for the one given to pt.serve."))
        body = bytearray()
        async for part in request.stream():
            body += part
            if len(body) > max_bytes:
                return refusal(413, too_large(max_bytes))
        try:
            work = (scores, bytes(body)) if request.method == "POST" else (status,)
            return await asyncio.to_thread(*work)
        except InputError as error:
            return refusal(400, error)

    app.add_route("/holder", endpoint, methods=["GET", "POST"])
    return app


def too_large(max_bytes: int) -> InputError:
    return InputError(
        f"The holder accepts requests of up to {max_bytes:,} bytes. Lower batch_size, or ask it to raise max_bytes."
    )

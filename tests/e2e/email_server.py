"""An SMTP server for the email tests. It writes its port to `port`, and what it accepts to `mail.jsonl`.

A recipient's local part picks its behaviour: `unknown` is refused, `busy` is put off twice,
`stall` is accepted and never answered, and `drop` is accepted and cut off. From `quota` on, every message is over the
daily quota, and `throttle` starts a second in which every message is throttled.
"""

import asyncio
import base64
import email
import email.policy
import json
import ssl
import sys
import time
from pathlib import Path

from aiosmtpd.smtp import SMTP, AuthResult, Envelope, LoginPassword, Session


def append_record(record: dict[str, object]) -> None:
    with Path("mail.jsonl").open("a") as log:
        log.write(json.dumps(record) + "\n")


class Handler:
    def __init__(self) -> None:
        self.deferral_count = 0
        self.is_over_quota = False
        self.throttle_end: float | None = None

    async def auth_XOAUTH2(self, server: SMTP, arguments: list[str]) -> AuthResult:
        if base64.b64decode(arguments[1]) == b"user=me\x01auth=Bearer valid-token\x01\x01":
            return AuthResult(success=True)
        await server.challenge_auth('{"status": "401"}')
        return AuthResult(success=False, handled=False)

    async def handle_RCPT(
        self, _server: SMTP, _session: Session, envelope: Envelope, address: str, _options: list[str]
    ) -> str:
        if address.startswith("unknown@"):
            return "550 5.1.1 No such user"
        if address.startswith("busy@") and self.deferral_count < 2:
            self.deferral_count += 1
            return "451 4.7.1 Try again later"
        envelope.rcpt_tos.append(address)
        return "250 OK"

    async def handle_DATA(self, server: SMTP, session: Session, envelope: Envelope) -> str:
        self.is_over_quota |= envelope.rcpt_tos[0].startswith("quota@")
        if self.is_over_quota:
            return "550 5.4.5 Daily user sending limit exceeded"
        if envelope.rcpt_tos[0].startswith("throttle@") and self.throttle_end is None:
            self.throttle_end = time.monotonic() + 1
        if time.monotonic() < (self.throttle_end or 0):
            return "454 Throttling failure: Maximum sending rate exceeded"
        message = email.message_from_bytes(envelope.original_content or b"", policy=email.policy.default)
        record = {
            "recipients": envelope.rcpt_tos,
            "ehlo_name": session.host_name,
            "encrypted": session.ssl is not None,
            "headers": {name.lower(): str(value) for name, value in message.items()},
            "parts": {
                part.get_filename() or part.get_content_type(): part.get_content()
                for part in message.walk()
                if not part.is_multipart()
            },
        }
        append_record(record)
        if envelope.rcpt_tos[0].startswith("stall@"):
            await asyncio.sleep(600)
        if envelope.rcpt_tos[0].startswith("drop@") and server.transport:
            server.transport.close()
        return "250 Queued"


def authenticate(
    _server: SMTP, _session: Session, _envelope: Envelope, _mechanism: str, login: LoginPassword
) -> AuthResult:
    return AuthResult(success=login == (b"me", b"p@ss word"), handled=False)


async def serve(security: str) -> None:
    handler, context = Handler(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    if security != "plain":
        context.load_cert_chain("server.pem", "server.key")
    if security == "mutual":
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations("ca.pem")
    starts_tls = security == "starttls"

    def create_protocol() -> SMTP:
        return SMTP(
            handler,
            hostname="localhost",
            tls_context=context if starts_tls else None,
            authenticator=authenticate,
            auth_required=starts_tls,
        )

    loop = asyncio.get_running_loop()
    implicit_tls = context if security in ("tls", "mutual") else None
    server = await loop.create_server(create_protocol, "127.0.0.1", 0, ssl=implicit_tls)
    Path("mail.jsonl").touch()
    Path("port.new").write_text(str(server.sockets[0].getsockname()[1]))
    Path("port.new").rename("port")
    await server.serve_forever()


asyncio.run(serve(sys.argv[1]))

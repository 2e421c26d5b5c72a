"""Start the Space as a user does, and mock the services that surround it on the Hub."""

import http.client
import socket
import subprocess
import time
from contextlib import closing, contextmanager, suppress
from urllib.parse import parse_qsl, urlencode, urlsplit

from helpers.support import COMMAND, QuietHandler

HUB_SANDBOX = (
    "allow-downloads allow-forms allow-modals allow-popups allow-popups-to-escape-sandbox "
    "allow-same-origin allow-scripts"
)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


@contextmanager
def start_server(command, **options):
    """Yield the URL that the server prints, and its process."""
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, text=True, **options
    ) as process:
        try:
            line = next((line for line in process.stdout if line.startswith("Serving")), None)
            assert line, "the server did not start"
            yield line.split(" at ")[1].split()[0], process
        finally:
            process.terminate()


def start_space(data, store, port=None, **options):
    port = port or find_free_port()
    command = [COMMAND, "serve", "--port", port, "--data", data, "--store", store]
    return start_server(command, **options)


def create_proxy_handler(upstream_url):
    """Return a reverse proxy that sets the forwarding headers as two proxies in series would."""
    upstream = urlsplit(upstream_url).netloc

    class ProxyHandler(QuietHandler):
        def do_GET(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            hops = [self.headers.get("X-Forwarded-For"), self.client_address[0], "10.16.0.7"]
            headers = {**self.headers, "X-Forwarded-For": ", ".join(filter(None, hops))}
            headers |= {"Host": upstream, "X-Forwarded-Host": self.headers["Host"]}
            with closing(http.client.HTTPConnection(upstream)) as connection:
                connection.request(self.command, self.path, body, headers)
                response = connection.getresponse()
                self.send_response_only(response.status)
                for name, value in response.getheaders():
                    if name.lower() != "transfer-encoding":
                        self.send_header(name, value)
                self.end_headers()
                with suppress(ConnectionError):  # the browser may have navigated away
                    while chunk := response.read1():
                        self.wfile.write(chunk)

        do_POST = do_GET

    return ProxyHandler


def create_frame_handler(frame_url):
    """Return a handler whose page embeds `frame_url` in a sandboxed frame."""
    frame = f'<iframe src="{frame_url}" sandbox="{HUB_SANDBOX}" width="1200" height="700"></iframe>'

    class FrameHandler(QuietHandler):
        def do_GET(self):
            self.send_reply(200, frame.encode(), {"Content-Type": "text/html"})

    return FrameHandler


def create_openid_handler(user):
    """Return an OpenID provider that signs every visitor in as `user`."""
    from joserfc import jwt
    from joserfc.jwk import RSAKey

    key = RSAKey.generate_key(2048, auto_kid=True)

    class OpenIdHandler(QuietHandler):
        def do_GET(self):
            issuer = f"http://{self.headers['Host']}"
            url = urlsplit(self.path)
            query = dict(parse_qsl(url.query))
            if url.path == "/authorize":
                grant = urlencode({"code": query["nonce"], "state": query["state"]})
                return self.send_reply(
                    302, headers={"Location": f"{query['redirect_uri']}&{grant}"}
                )
            metadata = {
                "issuer": issuer,
                "authorization_endpoint": f"{issuer}/authorize",
                "token_endpoint": f"{issuer}/token",
                "jwks_uri": f"{issuer}/keys",
                "keys": [key.as_dict(False)],
            }
            self.send_reply(200, metadata)

        def do_POST(self):
            form = dict(parse_qsl(self.rfile.read(int(self.headers["Content-Length"])).decode()))
            claims = {"iss": f"http://{self.headers['Host']}", "aud": "id", "sub": "1"}
            claims |= {"iat": int(time.time()), "exp": int(time.time()) + 600}
            claims |= {"nonce": form["code"], "preferred_username": user}
            token = jwt.encode({"alg": "RS256", "kid": key.kid}, claims, key)
            self.send_reply(200, {"access_token": "a", "token_type": "bearer", "id_token": token})

    return OpenIdHandler

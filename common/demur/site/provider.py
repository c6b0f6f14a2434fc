"""Signing in through the hospital's OpenID Connect provider: the authorisation code flow, with PKCE and a nonce."""

import hmac
from typing import Any

from authlib.integrations.starlette_client import OAuth
from fastapi import FastAPI, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.responses import PlainTextResponse, RedirectResponse
from starlette.middleware.sessions import SessionMiddleware

from demur.site import accounts
from demur.site.access import PROVIDER_PATH, address_of, give_cookie
from demur.site.folder import Site
from demur.site.settings import SignIn, tls_context
from demur.system.console import warn
from demur.system.errors import DemurError

_SECONDS_TO_SIGN_IN = 600


def provider_app(site: Site) -> FastAPI:
    """For `PROVIDER_PATH`. It has a cookie of its own, since the provider's redirect comes from another site."""
    settings, page = site.settings.sign_in, site.settings.page
    verify = tls_context(site.root, False, "", "", settings.authorities)
    client = OAuth().register(
        "hospital",
        client_id=settings.client_id,
        client_secret=settings.client_secret or None,
        server_metadata_url=f"{settings.issuer.rstrip('/')}/.well-known/openid-configuration",
        client_kwargs={"scope": settings.scope, "code_challenge_method": "S256", "verify": verify},
    )
    app = FastAPI(openapi_url=None, telemetry={"auto_configure": False})

    @app.get("/sign-in")
    async def sign_in(request: Request) -> Response:
        """The provider is told to ask again, or at a shared desk it would let the next person in as the last."""
        back = f"{page.address or f'http://{request.url.netloc}'}{PROVIDER_PATH}/callback"
        try:
            return await client.authorize_redirect(request, back, prompt="login")
        except Exception as error:  # its client raises those of the network, of TLS and of JSON
            return _failure(502, "The hospital's sign-in service cannot be reached", error)

    @app.get("/callback")
    async def callback(request: Request) -> Response:
        try:
            claims = await _claims(client, request, settings)
        except Exception as error:  # as above, and those of each check of the token
            return _failure(401, "The sign-in was not completed", error)
        try:
            name = accounts.checked_name(str(claims.get(settings.name_claim) or claims.get("email") or claims["sub"]))
        except DemurError as error:
            return _failure(403, f"The provider's {settings.name_claim} is no name that a read can carry", error)
        address = address_of(site, request)
        if not _may_read(settings, claims):
            await run_in_threadpool(refuse, name, address)
            return PlainTextResponse(
                f"{name} is in none of the groups that may read here. Ask who runs this site.", 403
            )
        cookie = await run_in_threadpool(accounts.begin_visit, site.ledger, name, address, "signed in by the provider")
        give_cookie(site, response := RedirectResponse("/", 303), cookie)
        return response

    def refuse(name: str, address: str) -> None:
        with site.ledger.writing() as session:
            accounts.note(session, name, "was refused, for want of a group", address)

    app.add_middleware(
        SessionMiddleware,
        secret_key=hmac.digest(site.secret, b"sessions", "sha256").hex(),
        session_cookie="demur_sign_in",
        max_age=_SECONDS_TO_SIGN_IN,
        path=PROVIDER_PATH,
        https_only=bool(page.address),
    )
    return app


async def _claims(client: Any, request: Request, settings: SignIn) -> dict[str, Any]:
    """Those of the verified ID token. Some providers put only the subject there, and the rest in their UserInfo."""
    token = await client.authorize_access_token(request)
    claims = dict(token["userinfo"])
    if (
        not {settings.name_claim, settings.groups_claim} <= claims.keys()
        and "userinfo_endpoint" in client.server_metadata
    ):
        further = await client.userinfo(token=token)
        return dict(further) | claims if further["sub"] == claims["sub"] else claims
    return claims


def _may_read(settings: SignIn, claims: dict[str, Any]) -> bool:
    groups = claims.get(settings.groups_claim)
    return any(group in settings.groups for group in ["*", *(groups if isinstance(groups, list) else [groups])])


def _failure(status: int, what: str, error: Exception) -> Response:
    warn(f"a sign-in through the provider failed: {type(error).__name__} {str(error)[:200]!r}")
    return PlainTextResponse(f"{what}. Open the worklist again to try once more; the site's log says why.", status)

"""The server of `demur serve`: images in, answers out, and no image kept."""

from demur.apps.web.server import web_app
from demur.apps.web.tasks import offered_bundles

__all__ = ["offered_bundles", "web_app"]

"""An answer in JSON. It imports nothing of the engine, so a server can give one before JAX has loaded."""

import json
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(json.dumps(body), status, headers, "application/json")

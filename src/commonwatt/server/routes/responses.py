"""Encoding of responses."""

from typing import Any

import polars as pl
from fastapi import Response
from fastapi.responses import JSONResponse

from commonwatt.core.table_output import format_csv, format_json
from commonwatt.core.text import escape_control_characters
from commonwatt.server import request_checks


class EscapedJsonResponse(JSONResponse):
    """JSON in which C1 controls are escaped too; the standard requires that only for C0 controls."""

    def render(self, content: Any) -> bytes:
        return escape_control_characters(super().render(content).decode()).encode()


def build_table_response(table: pl.DataFrame, response_format: str) -> Response:
    if response_format == "csv":
        return Response(format_csv(table), media_type=request_checks.CSV_MEDIA_TYPE)
    return Response(format_json(table), media_type=request_checks.JSON_MEDIA_TYPE)

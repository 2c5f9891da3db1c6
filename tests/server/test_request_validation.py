import json

import pytest
from fastapi.testclient import TestClient

from commonwatt.errors import CommonwattError
from commonwatt.server import hosting
from commonwatt.server.api import create_app
from commonwatt.server.request_checks import MAX_BODY_BYTES

VALID_ROW = {"site": "feeder", "timestamp": "2023-02-01T00:00:00+01:00", "power_kw": 1.5}
JSON_HEADERS = {"Content-Type": "application/json"}
TOKEN = "0123456789abcdef"


@pytest.mark.parametrize(
    ("overrides", "status_code", "message"),
    [
        ({"timestamp": "2023-02-01T00:30:00"}, 422, "Row 2: timestamp has no UTC offset"),
        ({"timestamp": "yesterday"}, 422, "Row 2: timestamp is wrong"),
        ({"timestamp": "2199-01-01T00:00:00Z"}, 422, "sender's clock"),
        ({"timestamp": 0}, 422, "sender's clock"),
        ({"site": "feder"}, 422, "no site 'feder'"),
        ({"power_w": 1}, 422, "power_w is not a known field"),
        ({"power_kw": True}, 422, "power_kw is a boolean"),
        ({"ghi_wm2": False}, 422, "ghi_wm2 is a boolean"),
        ({"power_kw": "1,5"}, 422, "power_kw is wrong"),
        ({"power_kw": float("inf")}, 422, "power_kw is wrong"),
        ({"power_kw": None, "energy_kwh": 1, "timestamp": "2023-02-01T00:05:00Z"}, 422, "30-minute"),
        ({"meter": "a"}, 409, "count twice"),
    ],
)
def test_invalid_row_rejects_whole_request(server, overrides, status_code, message):
    response = server.client.post(
        "/readings", content=json.dumps([VALID_ROW, VALID_ROW | overrides]), headers=JSON_HEADERS
    )
    assert response.status_code == status_code and message in response.json()["detail"]
    assert server.client.get("/sites/feeder/readings").json() == []


def test_rejects_malformed_bodies(server):
    def post_body(content, media_type):
        return server.client.post("/readings", content=content, headers={"Content-Type": media_type}).status_code

    for body in (b"", b"{", b"[" * 100_000, b"[1]", b"null", b'[{"site": "\xff"}]'):
        assert post_body(body, "application/json") == 422
    for body in (b"\xff\xfe", b"site,timestamp\nfeeder,2023-02-01T00:00Z,1", b"a;b\n1;2", b"site\n" + b"x" * 10**6):
        assert post_body(body, "text/csv") == 422
    assert post_body(json.dumps(VALID_ROW), "text/plain") == 415
    assert post_body(b" " * (MAX_BODY_BYTES + 1), "text/csv") == 413
    assert post_body(iter([b" " * MAX_BODY_BYTES, b" "]), "text/csv") == 413


@pytest.mark.parametrize(
    "query", ["quantiles=0", "origin=soon", "latency=-1h", "quantile=5", "format=xml", "origin=9999-12-31T23:00-10:00"]
)
def test_explains_invalid_queries(server, query):
    server.client.post("/readings", json=VALID_ROW)
    response = server.client.get(f"/sites/feeder/forecast?{query}")
    assert response.status_code in (409, 422) and response.json()["detail"].endswith(".")


def test_delete_requires_period(server):
    server.client.post("/readings", json=VALID_ROW)
    assert server.client.delete("/sites/feeder/readings").status_code == 422
    expected_row = VALID_ROW | {"timestamp": "2023-01-31T23:00:00+00:00", "meter": None}
    assert server.client.get("/sites/feeder/readings").json() == [expected_row]


def test_requires_token_except_for_health(server):
    client = TestClient(create_app(server.refresher, TOKEN))
    paths = client.get("/openapi.json").json()["paths"]
    assert {"/", "/readings", "/weather", "/sites/{site}/forecast", "/metrics", "/health"} <= set(paths)
    for path, methods in paths.items():
        for method in methods:
            for header in ("", f"Bearer {TOKEN}x", TOKEN, "Basic !", b"Bearer \xe9"):
                response = client.request(
                    method, path.format(site="feeder", group="town"), headers={"Authorization": header}
                )
                assert response.status_code == (200 if path == "/health" else 401)
    assert client.post("/readings", json=VALID_ROW, headers={"Authorization": f"Bearer {TOKEN}"}).status_code == 200
    assert client.get("/sites", auth=("anyone", TOKEN)).status_code == 200


@pytest.mark.parametrize(
    ("host", "status_code"), [("localhost:80", 200), ("[::1]:80", 200), ("localhost.example", 403)]
)
def test_requires_loopback_host_without_token(server, host, status_code):
    assert server.client.get("/sites", headers={"Host": host}).status_code == status_code


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"host": "0.0.0.0"}, "needs a token"),
        ({"host": ""}, "needs a token"),
        ({"token": "short"}, "16 or more"),
        ({"token": ""}, "16 or more"),
    ],
)
def test_rejects_unsafe_access_before_startup(tmp_path, options, message):
    defaults = {
        "host": "127.0.0.1",
        "port": 0,
        "database": None,
        "token": None,
        "certificate": None,
        "on_listening": print,
    }
    with pytest.raises(CommonwattError, match=message):
        hosting.run_server(tmp_path / "no run", [], **defaults | options)
    assert not any(tmp_path.iterdir())

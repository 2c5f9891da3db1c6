import polars as pl
import pytest

from commonwatt.core.table_output import write_table
from commonwatt.core.table_spool import open_table_spool


@pytest.mark.parametrize("suffix", [".csv", ".json", ".parquet"])
def test_spooled_parts_give_the_file_of_the_whole_table(tmp_path, suffix):
    parts = [
        pl.DataFrame({"site": "=a", "timestamp": [0, 10**6], "status": "ok"}),
        pl.DataFrame(schema={"site": pl.String}),
        pl.DataFrame({"site": "b", "timestamp": [0, 10**6, 2 * 10**6], "p_over_limit": 0.5, "status": "ok"}),
    ]

    def concatenate(tables):
        return pl.concat(tables, how="diagonal").cast({"timestamp": pl.Datetime("us", "Europe/Berlin")})

    actual_path, expected_path = tmp_path / "out [1]" / f"actual{suffix}", tmp_path / f"expected{suffix}"
    with open_table_spool(actual_path) as spool:
        first_rows = [spool.add(part) for part in reversed(parts)][::-1]
        assert spool.write(concatenate(first_rows), actual_path) == 5
    write_table(concatenate(parts), expected_path)
    assert list(actual_path.parent.iterdir()) == [actual_path]
    if suffix == ".parquet":
        assert pl.read_parquet(actual_path.read_bytes()).equals(concatenate(parts))
    else:
        assert actual_path.read_text() == expected_path.read_text()

"""Input size limits. Each is checked before the corresponding memory is allocated."""

from calendar import timegm

MAX_FILES = 100_000
MAX_FILE_BYTES = 8 * 2**30
MAX_UNPACKED_BYTES = 2**30
"""The total decompressed size of one file or archive."""
MAX_DOCUMENT_BYTES = 256 * 2**20
"""For JSON, XML, NEM12 and workbooks, which take many times their file size in memory."""
MAX_ROWS = 100_000_000
MAX_COLUMNS = 20_000
EDGE_COLUMN_COUNT = 50
"""The number of columns at each edge of a table that are searched for timestamps and site names."""
MAX_CELLS = 1_000_000_000
MAX_SHEET_CELLS = 30_000_000
"""The area of a sheet from A1 to its last used row and column. Each cell takes memory, even if it is empty."""
MAX_SITES = 200_000
"""The number of sites, meters and registers in one file."""
MIN_YEAR = 1971
MAX_YEAR = 2099
MIN_TIMESTAMP_S, END_TIMESTAMP_S = (timegm((year, 1, 1, 0, 0, 0)) for year in (MIN_YEAR, MAX_YEAR + 1))
MAX_SPAN_YEARS = 40
MAX_INTERVALS_PER_READING = 100
"""The maximum sparsity of a site's grid, beyond `GRID_ALLOWANCE_INTERVALS` intervals."""
GRID_ALLOWANCE_INTERVALS = 20_000
MAX_FORECAST_ISSUES = 64
"""The number of weather forecast issues retained per interval. The newest are retained."""
MAX_COVARIATES = 100
"""The number of future and past covariates of one site."""

"""The service's SQLite database, which every command also accepts as readings."""

"""Worker processes that compute daily fits into the cache, since threads of NumPy code contend for the GIL."""

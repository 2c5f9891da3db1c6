"""The HTTP routes, one module per job. Each route parses its request, calls the service and builds the response.

A module has `add_routes(router, context)`, and `server/api.py` lists it. Route names are public: they are the OpenAPI
operation ids and the `route` labels of the metrics.
"""

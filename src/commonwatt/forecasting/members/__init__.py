"""Blending of external members into a site's forecasts."""

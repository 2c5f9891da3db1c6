"""Reads the tables of `--future-covariates` and `--past-covariates`, and resamples them to a site's grid."""

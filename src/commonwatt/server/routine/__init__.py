"""The service's daily routine: scheduled forecasts, their archive, retention and retraining. `jobs` runs them."""

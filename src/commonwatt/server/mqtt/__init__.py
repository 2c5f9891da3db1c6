"""The service's MQTT client: readings in, forecasts and Home Assistant's discovery messages out."""

"""Home Assistant's discovery messages, which create a device with sensors for each site."""

import hashlib
import json
import re
from importlib.metadata import version
from typing import Any

from commonwatt.server.mqtt.topics import Topics

_ORIGIN = {"name": "commonwatt", "sw_version": version("commonwatt")}
# A forecast is no measurement or meter total, so these sensors have no `state_class`.
_POWER = {"device_class": "power", "unit_of_measurement": "W", "suggested_display_precision": 0}
_ENERGY = {"device_class": "energy", "unit_of_measurement": "kWh", "suggested_display_precision": 1}
_SENSORS: dict[str, dict[str, Any]] = {
    "power_now_w": {"name": "Power now", **_POWER},
    "energy_rest_of_today_kwh": {"name": "Energy rest of today", **_ENERGY},
    "energy_tomorrow_kwh": {"name": "Energy tomorrow", **_ENERGY},
    "energy_tomorrow_q10_kwh": {"name": "Energy tomorrow low", **_ENERGY},
    "energy_tomorrow_q90_kwh": {"name": "Energy tomorrow high", **_ENERGY},
    "status": {"name": "Status", "entity_category": "diagnostic"},
}
"""By their key in a site's `summary` message."""


def build_discovery_messages(discovery_prefix: str, topics: Topics, site_name: str) -> dict[str, str]:
    """Return the configuration payload of each sensor of a site, by topic."""
    device_id = _make_device_id(topics.prefix, site_name)
    summary_topic = topics.format_site_topic(site_name, "summary")
    messages = {}
    for key, sensor in _SENSORS.items():
        config = sensor | {
            "unique_id": f"{device_id}_{key}",
            "state_topic": summary_topic,
            "value_template": f"{{{{ value_json.{key} }}}}",
            "availability": [{"topic": topics.status}, {"topic": topics.format_site_topic(site_name, "status")}],
            "availability_mode": "all",
            "device": {"identifiers": [device_id], "name": f"{site_name} forecast", "manufacturer": "commonwatt"},
            "origin": _ORIGIN,
        }
        if key == "power_now_w":
            config["json_attributes_topic"] = summary_topic
            config["json_attributes_template"] = "{{ {'hourly_w': value_json.hourly_w} | tojson }}"
        messages[f"{discovery_prefix}/sensor/{config['unique_id']}/config"] = json.dumps(config)
    return messages


def _make_device_id(prefix: str, site_name: str) -> str:
    """Home Assistant allows only ASCII letters, digits, `_` and `-`. The digest keeps distinct names distinct."""
    digest = hashlib.sha256(json.dumps([prefix, site_name]).encode()).hexdigest()[:12]
    return f"commonwatt_{re.sub(r'[^A-Za-z0-9]+', '_', site_name)[:40]}_{digest}"

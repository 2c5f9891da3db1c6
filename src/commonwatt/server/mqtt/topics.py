"""The names of the topics that the service publishes."""

from dataclasses import dataclass
from urllib.parse import quote, unquote

ONLINE, OFFLINE = "online", "offline"
"""The payloads of an availability topic, and of Home Assistant's birth and last will messages."""


@dataclass(frozen=True)
class Topics:
    prefix: str

    @property
    def status(self) -> str:
        return f"{self.prefix}/status"

    @property
    def site_status_filter(self) -> str:
        return f"{self.prefix}/sites/+/status"

    def format_site_topic(self, site_name: str, leaf: str) -> str:
        """Percent-encode `site_name`, so that it is one level without wildcards or control characters."""
        return f"{self.prefix}/sites/{quote(site_name, safe='')}/{leaf}"

    def parse_site_name(self, site_topic: str) -> str:
        return unquote(site_topic.split("/")[-2])

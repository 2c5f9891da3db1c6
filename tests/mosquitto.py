"""A real MQTT broker on a free loopback port, and a client that records its messages."""

import os
import shutil
import socket
import subprocess
import time
from collections import defaultdict
from contextlib import contextmanager, suppress

import pytest
from paho.mqtt import client as mqtt

HOST, USERNAME, PASSWORD = "127.0.0.1", "commonwatt", "correct horse"


def wait_until(condition, timeout_s=120):
    """Return the first true result of `condition`."""
    deadline_s = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline_s, "timed out"
        time.sleep(0.02)
    return result


def find_free_port():
    with socket.create_server((HOST, 0)) as listener:
        return listener.getsockname()[1]


class Broker:
    """Requires `PASSWORD`. `port` has TLS if `certificate` is a PEM file; `plaintext_port` never has."""

    def __init__(self, directory, certificate=None):
        self._program = shutil.which("mosquitto", path=f"{os.environ['PATH']}{os.pathsep}/usr/sbin")
        if not self._program:
            pytest.skip("needs Mosquitto")
        self.port, self.plaintext_port = find_free_port(), find_free_port()
        self._config_path, password_path = directory / "mosquitto.conf", directory / "mosquitto.passwords"
        subprocess.run(["mosquitto_passwd", "-b", "-c", password_path, USERNAME, PASSWORD], check=True)
        lines = ["user root", f"password_file {password_path}", f"listener {self.port} {HOST}"]
        lines += [f"certfile {certificate}", f"keyfile {certificate}"] if certificate else []
        self._config_path.write_text("\n".join([*lines, f"listener {self.plaintext_port} {HOST}", ""]))

    @contextmanager
    def run(self):
        """Start with no retained messages or sessions, and yield a `Recorder`."""
        with subprocess.Popen([self._program, "-c", self._config_path], stderr=subprocess.DEVNULL) as process:
            try:
                wait_until(self._is_listening)
                with Recorder(self.plaintext_port) as recorder:
                    yield recorder
            finally:
                process.kill()

    def _is_listening(self):
        with suppress(OSError), socket.create_connection((HOST, self.plaintext_port)):
            return True


class Recorder:
    """Subscribes to every topic, and keeps the payloads by topic."""

    def __init__(self, port):
        self.port, self.payloads = port, defaultdict(list)
        self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2)
        self._client.username_pw_set(USERNAME, PASSWORD)
        self._client.on_message = lambda _client, _, message: self.payloads[message.topic].append(message.payload)

    def __enter__(self):
        self._client.connect(HOST, self.port)
        self._client.subscribe("#")
        self._client.loop_start()
        return self

    def __exit__(self, *_):
        self._client.disconnect()
        self._client.loop_stop()

    def publish(self, topic, payload, retain=False):
        self._client.publish(topic, payload, qos=1, retain=retain).wait_for_publish(120)

    def wait_for(self, topic, condition=bool):
        """Return the latest payload of `topic` once it meets `condition`."""
        return wait_until(lambda: [payload for payload in self.payloads[topic][-1:] if condition(payload)])[0]

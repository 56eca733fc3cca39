"""Flower, and a real Chromium to look at it with."""

import base64
import urllib.error
import urllib.request

from support.servers import free_port, listening

LOGIN = {"Authorization": "Basic " + base64.b64encode(b"ann:pw").decode()}


def flower(fleet, *flags, command=("celeriac", "flower", "-A", "support.shop:app"), port=None):
    port = port or free_port()
    fleet.flower = fleet.spawn(*command, f"--port={port}", *flags)
    fleet.flower.wait_for(lambda: listening(port), "Flower")
    return f"http://127.0.0.1:{port}"


def get(url, headers=None, data=None):
    try:
        with urllib.request.urlopen(urllib.request.Request(url, data, headers or {})) as response:
            return response.status, response.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()

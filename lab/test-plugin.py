#!/usr/bin/python3
"""Stands in for other vendors' kubelet plugins in the tests. It uses grpcio, a different gRPC stack from ours.

Its argument is a file with a JSON list of plugins, each with `socket`, `type`, `name`, `versions`, and
optionally an `endpoint` and a `quirk`, which is a way to misbehave. It prints "ready", and then
"SOCKET-NAME EVENT" for each call. It encodes messages by hand, so that a mistake in our own .proto
files cannot go unnoticed.
"""

import json
import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import grpc

NEVER = threading.Event()


def print_line(line: str) -> None:
    os.write(1, f"{line}\n".encode())


def field(number: int, content: str | bytes) -> bytes:
    """Encodes a length-delimited protobuf field."""
    data = content.encode() if isinstance(content, str) else content
    length, left = b"", len(data)
    while left >= 0x80:
        length, left = length + bytes([left & 0x7F | 0x80]), left >> 7
    return bytes([number << 3 | 2]) + length + bytes([left]) + data


class Plugin:
    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec, self.quirk = spec, spec.get("quirk")
        self.calls: list[str] = []

    def log_event(self, event: str) -> bool:
        """Prints the event, and returns whether it is the first of its kind."""
        print_line(f"{Path(self.spec['socket']).name} {event}")
        self.calls.append(event)
        return self.calls.count(event) == 1

    def get_info(self, _request: bytes, _context: grpc.ServicerContext) -> bytes:
        self.log_event("asked")
        if self.quirk == "garbage":
            return b"\xff" * 50
        if self.quirk == "huge":
            return field(2, "x" * (16 << 20))
        if self.quirk == "hangs":
            NEVER.wait()
        spec = self.spec
        versions = b"".join(field(4, version) for version in spec["versions"])
        return field(1, spec["type"]) + field(2, spec["name"]) + field(3, spec.get("endpoint", "")) + versions

    def notify(self, request: bytes, _context: grpc.ServicerContext) -> bytes:
        self.log_event("registered" if request.startswith(b"\x08\x01") else "refused")
        return b""

    def node_info(self, package: str) -> Callable[[bytes, grpc.ServicerContext], bytes]:
        def answer(_request: bytes, context: grpc.ServicerContext) -> bytes:
            first = self.log_event(f"node-info-{package}")
            if self.quirk == "fails" or (self.quirk == "fails-once" and first):
                context.abort(grpc.StatusCode.INTERNAL, "not now")
            if self.quirk == "node-info-hangs":
                NEVER.wait()
            return b"" if self.quirk == "no-node-id" else field(1, "node1")

        return answer

    def options(self, _request: bytes, context: grpc.ServicerContext) -> bytes:
        if self.quirk == "fails":
            context.abort(grpc.StatusCode.INTERNAL, "not now")
        return b""

    def list_and_watch(self, _request: bytes, context: grpc.ServicerContext) -> Iterator[bytes]:
        first, ended = self.log_event("stream"), threading.Event()
        context.add_callback(ended.set)
        yield field(1, field(1, "one") + field(2, "Unhealthy" if self.quirk == "unhealthy" else "Healthy"))
        if not (self.quirk == "fails-once" and first):
            ended.wait()

    def serve(self) -> object:
        """Starts serving, and returns the socket or server. It closes when the caller drops it."""
        path = Path(self.spec["socket"])
        path.parent.mkdir(parents=True, exist_ok=True)
        if self.quirk in ("silent", "starting"):
            raw = socket.socket(socket.AF_UNIX)
            raw.bind(str(path))
            if self.quirk == "silent":
                raw.listen()
            return raw
        unary, stream = grpc.unary_unary_rpc_method_handler, grpc.unary_stream_rpc_method_handler
        services = {
            "csi.v0.Node": {"NodeGetInfo": unary(self.node_info("v0"))},
            "csi.v1.Node": {"NodeGetInfo": unary(self.node_info("v1"))},
            "v1beta1.DevicePlugin": {
                "GetDevicePluginOptions": unary(self.options),
                "Allocate": unary(lambda _request, _context: field(1, b"")),
                "ListAndWatch": stream(self.list_and_watch),
            },
        }
        if self.quirk != "no-registration":
            services["pluginregistration.Registration"] = {
                "GetInfo": unary(self.get_info),
                "NotifyRegistrationStatus": unary(self.notify),
            }
        handlers = [grpc.method_handlers_generic_handler(name, calls) for name, calls in services.items()]
        server = grpc.server(ThreadPoolExecutor(8), handlers=handlers)
        server.add_insecure_port(f"unix:{path}")
        server.start()
        return server


def main() -> None:
    servers = [Plugin(spec).serve() for spec in json.loads(Path(sys.argv[1]).read_text())]
    print_line(f"ready with {len(servers)}")
    signal.pause()


if __name__ == "__main__":
    main()

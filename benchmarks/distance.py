"""`python -m benchmarks.distance FRONT PORT`: a proxy that holds each request for a millisecond."""

import contextlib
import socket
import sys
import threading
import time


def relay(source, sink, delay):
    sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    with contextlib.suppress(OSError):
        while data := source.recv(2**22):
            if delay:
                time.sleep(delay)
            sink.sendall(data)
    with contextlib.suppress(OSError):
        sink.shutdown(socket.SHUT_RDWR)


if __name__ == "__main__":
    listener = socket.create_server(("127.0.0.1", int(sys.argv[1])), backlog=1024)
    while True:
        client, _ = listener.accept()
        with contextlib.suppress(ConnectionRefusedError):
            store = socket.create_connection(("127.0.0.1", int(sys.argv[2])))
            for way in ((client, store, 0.001), (store, client, 0)):
                threading.Thread(target=relay, args=way).start()

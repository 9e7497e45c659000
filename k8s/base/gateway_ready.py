"""A gateway pod's readiness: its own gateway is ready, or else no pod behind the given Service has one.

KubeRay submits the job that starts the gateways only once every pod is ready, so a plain probe of the port
would wait for ever.
"""

import socket
import ssl
import sys
from concurrent.futures import ThreadPoolExecutor
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from urllib.parse import urlsplit

service = urlsplit(sys.argv[1])


def is_ready(address: str) -> bool:
    if service.scheme == "https":  # like the kubelet's probes, it checks no certificate and sends no secret
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection(address, service.port, timeout=1.5, context=context)
    else:
        connection = HTTPConnection(address, service.port, timeout=1.5)
    try:
        connection.request("GET", "/v2/health/ready")
        return connection.getresponse().status == 200
    except (OSError, HTTPException):
        return False


def listed() -> set[str]:
    try:
        return {found[4][0] for found in socket.getaddrinfo(service.hostname, None)}
    except socket.gaierror:  # a headless Service with no ready pod has no address
        return set()


if not is_ready("127.0.0.1") and any(ThreadPoolExecutor().map(is_ready, listed())):
    sys.exit("This pod has no ready gateway, and another has.")

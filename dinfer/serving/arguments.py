"""Checks the arguments of `dinfer.serve` against each other, and makes settings of them."""

from pathlib import Path

from dinfer.errors import UsageError
from dinfer.options.server import ServeOptions
from dinfer.runtime.load_settings import LoadSettings
from dinfer.runtime.settings import WorkerSettings
from dinfer.runtime.wire.address import is_loopback, is_wildcard
from dinfer.runtime.wire.tls import File, worker_tls
from dinfer.runtime.wire.tokens import CONTROL_VARIABLE, configured_token, standalone_token
from dinfer.serving.coordinator.placement.resources import gateway_resources
from dinfer.serving.coordinator.ray.session import EMBEDDED, ray_address
from dinfer.serving.coordinator.settings import ServerSettings
from dinfer.serving.gateway.access import Access
from dinfer.serving.gateway.catalogue import Policy
from dinfer.serving.gateway.settings import GatewaySettings


def settings_of(options: ServeOptions) -> ServerSettings:
    gateway_needs, resources = gateway_resources(options.resources)
    load = LoadSettings.of(options, resources=resources)
    access = Access(_token(options.token_file), _token(options.control_token_file, CONTROL_VARIABLE))
    workers = WorkerSettings.of(options, threads=None, tls=worker_tls(options.worker_tls))
    target, host = ray_address(options.ray), options.host
    gateway = GatewaySettings.of(
        options, access=access, worker_tls=workers.tls, shares_cores=target == EMBEDDED and not options.remote
    )
    gateway.check_can_listen(options.insecure)
    remote_token = None
    if options.remote:
        remote_token = standalone_token(
            access.control_token, access.token, host, "a server with --remote", "--control-token-file"
        )
    if options.gateways > 1 and (target == EMBEDDED or not (is_wildcard(host) or is_loopback(host))):
        raise UsageError(
            "Each gateway has a node of its own, so several need --ray ADDRESS and --host 0.0.0.0."
        )
    if options.deployment is not None and target == EMBEDDED:
        raise UsageError("An embedded Ray ends with its server, so a named deployment needs --ray ADDRESS.")
    if target in (None, EMBEDDED) and options.deployment is None and not gateway_needs:
        gateway.check_ports_are_free()  # otherwise they may be its own, or another node's
    return ServerSettings.of(
        options,
        load=load,
        policy=Policy.of(options),
        gateway=gateway,
        gateway_needs=gateway_needs,
        workers=workers,
        remote_token=remote_token,
    )


def _token(file: File, *variable: str) -> str | None:
    return configured_token(None if file is None else Path(file), *variable)

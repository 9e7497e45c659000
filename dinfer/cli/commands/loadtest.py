from pathlib import Path
from typing import Annotated

import typer

from dinfer.cli.flags import loadtest as own
from dinfer.cli.flags import outputs as tensor_outputs
from dinfer.cli.flags import shared as flags
from dinfer.cli.flags import tensors as tensor_flags
from dinfer.errors import Error


def loadtest(
    context: typer.Context,
    name: Annotated[
        str | None, typer.Argument(help="The model's name on the server.", show_default=False)
    ] = None,
    url: flags.Url = flags.DEFAULT_URL,
    version: own.Version = None,
    concurrency: own.Concurrency = None,
    rate: own.Rate = None,
    poisson: own.Poisson = False,
    duration: own.Duration = 10,
    warmup: own.Warmup = 1,
    timeout: own.Timeout = 10,
    connect_timeout: own.ConnectTimeout = 3,
    connections: own.Connections = 1,
    processes: own.Processes = 1,
    max_outstanding: own.MaxOutstanding = None,
    data: tensor_flags.InputData = None,
    input_name: tensor_flags.InputNames = None,
    input_shape: tensor_flags.InputShapes = None,
    shape: flags.Shapes = None,
    quantize: tensor_flags.QuantizeInput = False,
    scale: tensor_flags.Scale = None,
    mean: tensor_flags.Mean = None,
    std: tensor_flags.Std = None,
    output_name: tensor_outputs.OutputNames = None,
    expect: own.Expect = None,
    tolerance: own.Tolerance = None,
    token_file: flags.TokenFile = None,
    tls: flags.UseTls = False,
    tls_cert: flags.TlsCert = None,
    tls_key: flags.TlsKey = None,
    tls_ca: flags.TlsCa = None,
    merge: own.Merge = None,
    shards: own.Shards = None,
    wait: own.Wait = 0,
    out: Annotated[Path | None, typer.Option(metavar="FILE", help="Save the report, as JSON.")] = None,
    html: Annotated[Path | None, typer.Option(metavar="FILE", help="Save it as a page with plots.")] = None,
    as_json: flags.AsJson = False,
    max_p99_ms: own.MaxP99 = None,
    max_error_rate: own.MaxErrorRate = None,
) -> None:
    """Put a server under load, or merge the reports of such runs."""
    from dinfer.cli.views import loadtest as views
    from dinfer.tools.loadtest.page import report_as_html
    from dinfer.tools.loadtest.report_files import gather, prepare_to_write, write_whole
    from dinfer.tools.loadtest.report_format import report_as_json
    from dinfer.tools.loadtest.summary import Summary
    from dinfer.tools.loadtest.verdict import judge

    own.check_combination(context)
    mode, levels = own.parse_load(concurrency, rate, poisson)
    for path in filter(None, (out, html)):
        prepare_to_write(path)
    if name is None:
        report = gather(merge or [], shards, wait)
    else:
        from dinfer.cli.lifetime import event_set_on_signals
        from dinfer.client.messages import version_text
        from dinfer.runtime.wire.tls import Tls
        from dinfer.runtime.wire.tokens import configured_token
        from dinfer.tools.loadtest.generator import Job
        from dinfer.tools.loadtest.load_processes import run_load_test
        from dinfer.tools.loadtest.requests import prepare_requests, usual_max_outstanding
        from dinfer.tools.loadtest.settings import Resources, Settings
        from dinfer.tools.loadtest.target import Target

        tls_files = Tls(cert=tls_cert, key=tls_key, ca=tls_ca)
        target = Target(url, configured_token(token_file), tls_files if tls or tls_cert or tls_ca else None)
        typical = flags.parse_shapes(shape)
        requests, inputs = prepare_requests(
            name,
            version_text(version),
            target.metadata(name, version_text(version), connect_timeout),
            files=tensor_flags.parse_input_files(data, input_name, input_shape, quantize, scale, mean, std),
            typical=typical,
            output_names=output_name,
            expected_files=tensor_flags.split_list(expect) if expect else None,
            tolerance=tolerance,
        )
        settings = Settings(
            url=url,
            model=name,
            model_version=version_text(version),
            inputs=inputs,
            checked=bool(expect),
            mode=mode,
            levels=levels,
            duration=duration,
            warmup=warmup,
            timeout=timeout,
        )
        resources = Resources(
            processes=processes,
            connections=connections,
            max_outstanding=max_outstanding or usual_max_outstanding(requests),
        )
        job = Job(target, settings, resources, requests, not data, connect_timeout)
        line = views.ProgressLine(settings)
        with event_set_on_signals() as stop:  # so that what was measured is still reported
            try:
                report = run_load_test(job, stop, line.show)
            finally:
                line.clear()

    summary = Summary(report)
    verdict = judge(summary, max_p99_ms, max_error_rate)
    try:
        if out:
            write_whole(out, report_as_json(summary, verdict) + "\n")
        if html:
            write_whole(html, report_as_html(summary, verdict))
    finally:  # a full disk must not lose the results
        views.print_results(summary, verdict, as_json)
    if verdict.failures:
        raise Error("\n".join(verdict.failures))

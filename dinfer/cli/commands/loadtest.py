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
        from dinfer.cli import loadtest_run
        from dinfer.client.messages import version_text
        from dinfer.tools.loadtest.answers import read_expected
        from dinfer.tools.loadtest.generator import Job
        from dinfer.tools.loadtest.samples import describe_inputs, make_samples, usual_max_outstanding
        from dinfer.tools.loadtest.settings import Resources, Settings

        target = loadtest_run.target_of(url, token_file, tls, tls_cert, tls_key, tls_ca)
        typical = flags.parse_shapes(shape)
        metadata = target.metadata(name, version_text(version), connect_timeout)
        inputs, outputs = tensor_flags.served_tensors(metadata)
        loadtest_run.check_shapes(inputs, typical)
        sets = tensor_flags.input_sets(
            inputs, data, input_name, input_shape, quantize, scale, mean, std, typical=typical
        )
        outputs = tensor_flags.pick_tensors("output", outputs, output_name, {})
        files = tensor_flags.split_list(expect)
        expected = read_expected(files, outputs, len(sets), tolerance) if expect else []
        asked_for = [info.name for info in outputs] if output_name else []
        samples = make_samples(name, version_text(version), sets, asked_for, expected)
        settings = Settings(
            url=url,
            model=name,
            model_version=version_text(version),
            inputs=describe_inputs(sets),
            checked=bool(expected),
            mode=mode,
            levels=levels,
            duration=duration,
            warmup=warmup,
            timeout=timeout,
        )
        resources = Resources(
            processes=processes,
            connections=connections,
            max_outstanding=max_outstanding or usual_max_outstanding(samples),
        )
        report = loadtest_run.run(Job(target, settings, resources, samples, connect_timeout))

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

import gc
import os
import signal

import pytest
from hypothesis import HealthCheck, settings

# The tests' own use of onnxruntime, as a judge, must not report to its makers either.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
# Or its idle threads spin for a tenth of a second in each new process, and after each product.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
# An embedded Ray gathers unmet demand only every 10 s, and tests of scaling wait for that.
os.environ.setdefault("RAY_gcs_pull_resource_loads_period_milliseconds", "500")
for name in (
    "RAY_ADDRESS",
    "DINFER_TOKEN",
    "DINFER_CONTROL_TOKEN",
    "DINFER_WORKER_TLS",
    "DINFER_SHARED_MEMORY",
):
    os.environ.pop(name, None)
for name in [name for name in os.environ if name.startswith("OTEL_")]:
    del os.environ[name]

# A shell starts a background job with SIGINT ignored, which the tests of Ctrl-C would inherit.
signal.signal(signal.SIGINT, signal.default_int_handler)

pytest.register_assert_rewrite("tests.support")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(scope="session", autouse=True)
def private_config(tmp_path_factory):
    """So that no test reads or makes the user's own token, or their cache of plans."""
    os.environ["XDG_CONFIG_HOME"] = str(tmp_path_factory.mktemp("config"))
    os.environ["DINFER_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture
def shorten(monkeypatch):
    """Sets one of `dinfer.timers`, here and in the commands that the test goes on to start."""
    return lambda timer, seconds: monkeypatch.setenv(timer.variable, str(seconds))


@pytest.fixture(scope="session")
def ray_address():
    """One embedded Ray for this process. Commands that they start inherit its token and can join it."""
    from dinfer.serving.coordinator.ray.session import ray_session

    with ray_session("local"):
        import ray

        yield ray.get_runtime_context().gcs_address


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Marks the slow tests, and orders and groups all tests so that pytest-xdist's processes end together.

    A file's tests stay in one process, with its fixtures. The quick files that use Ray all go to one, which
    starts on them at once. The slow ones are too long for that, so there each process has its own Ray.
    """
    from tests.support.slow import SLOW, place_among_slow

    places = {item: place_among_slow(item.nodeid) for item in items}
    on_ray = {item.path for item in items if places[item] is None and "ray_address" in item.fixturenames}
    for item in items:
        group = item.nodeid.partition("::")[0]
        if places[item] is not None:
            item.add_marker(pytest.mark.slow)
        elif item.path in on_ray:
            places[item], group = len(SLOW), "ray"
        else:
            places[item] = len(SLOW) + 1
        item.add_marker(pytest.mark.xdist_group(group))
    items.sort(key=places.get)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks thousands of tests and their parameters

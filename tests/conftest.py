import gc
import os

import pytest
from hypothesis import HealthCheck, settings

# The tests' own use of onnxruntime, as a judge, must not report to its makers either.
os.environ["ORT_DISABLE_TELEMETRY"] = "1"
os.environ.setdefault("GRPC_VERBOSITY", "ERROR")
# Or its idle threads spin for a tenth of a second in each new process, and after each product.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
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


@pytest.fixture(scope="session")
def ray_address():
    """One embedded Ray for all tests. Commands that they start inherit its token and can join it."""
    from dinfer.serving.coordinator.ray.session import ray_session

    with ray_session("local"):
        import ray

        yield ray.get_runtime_context().gcs_address


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """For pytest-xdist: the files that use Ray all go to one process, which starts on them at once."""
    on_ray = {item.path for item in items if "ray_address" in item.fixturenames}
    items.sort(key=lambda item: item.path not in on_ray)
    for item in items:
        item.add_marker(pytest.mark.xdist_group("ray" if item.path in on_ray else item.path.stem))


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks thousands of tests and their parameters

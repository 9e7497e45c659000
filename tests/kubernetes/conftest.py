import pytest

from tests.kubernetes.manifests import build_all


@pytest.fixture(scope="session")
def built(tmp_path_factory):
    """The objects of each folder of k8s/. A test copies any that it changes."""
    return build_all(tmp_path_factory.mktemp("manifests"))

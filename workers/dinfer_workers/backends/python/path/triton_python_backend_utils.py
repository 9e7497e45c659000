"""This folder is on a model's path, so that the processes which it spawns can import its script too."""

import sys

from dinfer_workers.backends.python import api

sys.modules["triton_python_backend_utils"] = sys.modules["c_python_backend_utils"] = api

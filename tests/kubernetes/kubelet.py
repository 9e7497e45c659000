"""Runs a container's command on a test host, and supplies what a cluster would: Secrets, mounts and names."""

import base64
import os
import re
import subprocess

import psutil

from tests.kubernetes.manifests import one
from tests.support.processes import DINFER, wait_until


class Container(subprocess.Popen):
    def __init__(self, line, environment, log):
        self._log = log
        with log.open("w") as file:
            super().__init__(line, env=environment, stdout=file, stderr=file)

    @property
    def log(self):
        return self._log.read_text()

    def wait_for(self, pattern):
        """Gives what matched in its log."""
        wait_until(lambda: self.poll() is not None or re.search(pattern, self.log), seconds=180)
        assert self.poll() is None, self.log
        return re.search(pattern, self.log)[0]

    def terminate_command(self):
        """As a kubelet does, it signals only the container's first process."""
        (first,) = psutil.Process(self.pid).children()
        first.terminate()
        self.wait(60)

    def finish(self, status=0):
        assert self.wait(150) == status, self.log
        return self.log


class Kubelet:
    def __init__(self, objects, folder, environment):
        """`environment` is what every container has from its image."""
        self._objects, self._folder, self._containers = objects, folder, []
        paths = {"PATH": f"{DINFER.parent}:{os.environ['PATH']}", "PYTHONPATH": os.getenv("PYTHONPATH", "")}
        self._environment = paths | environment

    def publish(self, names):
        """Makes each name resolve to its hosts."""
        lines = [f"{host.address} {name}\n" for name, hosts in names.items() for host in hosts]
        (self._folder / "hosts").write_text("".join(["127.0.0.1 localhost\n", *lines]))

    def claim(self, name):
        (self._folder / name).mkdir(exist_ok=True)
        return self._folder / name

    def secret(self, name, key):
        return base64.b64decode(one(self._objects, "Secret", name)["data"][key]).decode()

    def start(self, pod, host, command=None, **given):
        """`given` are variables that the cluster adds, or other values for the container's own."""
        container, log = pod.container, self._folder / f"{pod.name}-{len(self._containers)}.log"
        variables = {entry["name"]: self._value(entry) for entry in container.get("env", [])} | given
        mounts = self._mounts(pod)

        def expanded(word):
            word = re.sub(r"\$\((\w+)\)", lambda found: variables[found[1]], word)
            for path, folder in mounts.items():
                word = re.sub(rf"(?<![\w/]){path}\b", str(folder), word)
            return word

        words = map(expanded, command or container["command"] + container.get("args", []))
        resolving = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /etc/hosts && exec "$@"']
        line = [*host.prefix, *resolving, self._folder / "hosts", *words]
        self._containers.append(Container(line, self._environment | host.env | variables, log))
        return self._containers[-1]

    def close(self):
        """All that a container started ends with its host."""
        for container in self._containers:
            container.kill()
            container.wait()

    def _value(self, entry):
        return entry["value"] if "value" in entry else self.secret(**entry["valueFrom"]["secretKeyRef"])

    def _mounts(self, pod):
        volumes, folders = {volume["name"]: volume for volume in pod.spec["volumes"]}, {}
        for mount in pod.container["volumeMounts"]:
            volume = volumes[mount["name"]]
            if claim := volume.get("persistentVolumeClaim"):
                folders[mount["mountPath"]] = self.claim(claim["claimName"])
            elif files := volume.get("configMap"):
                folder = folders[mount["mountPath"]] = self.claim(files["name"])
                for name, text in one(self._objects, "ConfigMap", files["name"])["data"].items():
                    if not (folder / name).exists():
                        (folder / name).write_text(text)
        return folders

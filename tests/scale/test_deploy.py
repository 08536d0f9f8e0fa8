import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

import knnd
from knnd.local import LIVENESS, READINESS

DEPLOY = Path(__file__).parents[2] / "deploy"
CHART = DEPLOY / "helm" / "knnd"
needs_helm = pytest.mark.skipif(not shutil.which("helm"), reason="needs helm")


def test_the_real_tritonclient_classifies(serve):
    token = "0123456789abcdef"
    address = serve(tokens=(token,)).address
    with knnd.connect(address, token=token) as client:
        client.fit("array", [[0, 0], [5, 5]], labels=["near", "far"], k=1)
        client.fit("table", {"size": [1, 10], "colour": ["red", "blue"]}, targets=[10, 20], k=1)
        client.fit("text", ["a good dog", "a bad cat"], labels=[True, False], k=1)
    said = subprocess.check_output(
        [sys.executable, Path(__file__).with_name("triton_caller.py"), address, token], text=True
    )
    assert "INVALID_ARGUMENT" in said and "takes 2 columns" in said


def rendered(*settings):
    flags = [part for setting in settings for part in ("--set", setting)]
    subprocess.run(["helm", "lint", "--strict", CHART, *flags], check=True, capture_output=True)
    text = subprocess.run(
        ["helm", "template", "knnd", CHART, *flags], check=True, capture_output=True
    ).stdout
    return {
        (each["kind"], each["metadata"]["name"]): each["spec"]
        for each in yaml.safe_load_all(text)
        if each
    }


def container(objects, name="knnd"):
    return objects["Deployment", name]["template"]["spec"]["containers"][0]


@needs_helm
def test_the_chart_renders_in_each_mode():
    default = rendered()
    assert set(default) == {
        ("Deployment", "knnd"),
        ("Service", "knnd"),
        ("PersistentVolumeClaim", "knnd"),
    }
    assert "--tls-key=/tls/tls.key" in container(default)["args"]
    for probe, service in (("startup", LIVENESS), ("liveness", LIVENESS), ("readiness", READINESS)):
        assert container(default)[f"{probe}Probe"]["grpc"] == {"port": 50052, "service": service}
    (kernels,) = (m for m in container(default)["volumeMounts"] if m["mountPath"] == "/cache")
    volumes = {v["name"]: v for v in default["Deployment", "knnd"]["template"]["spec"]["volumes"]}
    assert "persistentVolumeClaim" in volumes[kernels["name"]] and not kernels.get("readOnly")
    assert [port["port"] for port in default["Service", "knnd"]["ports"]] == [50051, 8080]
    assert "--threads=3" in container(rendered("threads=3"))["args"]
    assert (
        "--client-ca=/tls/ca.crt" in container(rendered("tls.mutual=true", "tokenSecret="))["args"]
    )
    assert (
        "--insecure" in container(rendered("insecure=true", "tls.secret=", "tokenSecret="))["args"]
    )
    assert container(rendered("gpus=2"))["resources"]["limits"] == {"nvidia.com/gpu": 2}
    spread = rendered("replicas=3", "persistence.existingClaim=shared", "dask=tcp://scheduler:8786")
    assert (
        spread["Service", "knnd-replicas"]["clusterIP"] == "None"
        and spread["Deployment", "knnd-replicas"]["replicas"] == 3
    )
    assert {"--read-only", "--dask=tcp://scheduler:8786"} <= set(
        container(spread, "knnd-replicas")["args"]
    )


@needs_helm
@pytest.mark.parametrize("unsafe", ["tls.secret=", "tokenSecret=", "replicas=2"])
def test_the_chart_refuses_what_could_not_start(unsafe):
    with pytest.raises(subprocess.CalledProcessError):
        rendered(unsafe)


@pytest.mark.skipif(not shutil.which("docker-compose"), reason="needs docker-compose")
def test_the_compose_file_is_valid_and_publishes_only_on_loopback():
    text = subprocess.check_output(
        ["docker-compose", "-f", DEPLOY / "compose.yaml", "config"],
        env=os.environ | {"KNND_TOKEN": "x" * 16},
    )
    services = yaml.safe_load(text)["services"]
    assert set(services) == {"knnd", "scheduler", "worker", "prometheus"}
    assert {
        port["host_ip"] for service in services.values() for port in service.get("ports", ())
    } == {"127.0.0.1"}

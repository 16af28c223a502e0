"""A PyTorch program or module as a model, on the platforms that take its export to ONNX."""

import shutil
import subprocess
import sys

import numpy as np
import onnx
import pytest

import regression
from regression.core.errors import ModelError, SettingsError
from regression.toolchains.vendors import EXECUTORCH, environments
from tests.support import projects, pytorch
from tests.support.onnx_text import normal

pytestmark = pytest.mark.toolchain("executorch")

# Each of these operators changed in opset 18. The Pad comes first, since nncase and Hexagon get a mean
# wrong when it follows one: see cases/differences/padded_mean.
CNN = """
def forward(self, x):
    y = F.pad(x, (0, 2, 0, 2))
    y = F.interpolate(F.max_pool2d(F.relu(F.conv2d(y, self.w)), 2), scale_factor=2.0)
    y = torch.cat(y.chunk(2, 1)[::-1], 1)
    return F.linear(F.adaptive_avg_pool2d(y, 1).flatten(1), self.v)
"""


@pytest.fixture(scope="module")
def network(tmp_path_factory):
    return pytorch.write_network(tmp_path_factory.mktemp("pytorch") / "model.pt2")


def case_for(project, model, text=""):
    folder = project.case(text=text)
    shutil.copy(model, folder / "model.pt2")
    (folder / "case.toml").write_text((folder / "case.toml").read_text().replace("model.onnx", "model.pt2"))


def test_a_program_runs_in_pytorch_and_its_export_in_every_other_stage(project, network):
    case_for(project, network)
    project.run().assert_outcomes(passed=1)
    entry = project.entry()
    assert set(project.statuses().values()) == {"ran"}
    assert entry["stages"]["float"]["backend"] == "pytorch"
    assert "torch" in entry["versions"]
    assert all(layer["snr_db"] > 25 for layer in entry["layers"])
    assert "torch" not in sys.modules


def test_float_is_what_the_weights_give(network):
    x = projects.samples()["x"]
    w1, w2, w3 = map(onnx.numpy_helper.to_array, projects.network().graph.initializer)
    found = regression.load(network).run("float", {"x": x}).floats["y"]
    np.testing.assert_allclose(found, x @ w1 @ w2 @ w3, atol=1e-5)


def test_an_export_that_is_one_percent_off_fails(project, network, monkeypatch):
    """Quantisation noise would hide that."""
    from regression.frontends.pytorch import tidying

    def spoil(content):
        model = onnx.load_model_from_string(content)
        weights = model.graph.initializer[0]
        weights.raw_data = (onnx.numpy_helper.to_array(weights) * np.float32(1.01)).tobytes()
        return model.SerializeToString()

    monkeypatch.setenv("REGRESSION_CACHE", str(project.path / "cache"))
    monkeypatch.setattr(tidying, "tidy", spoil)
    case_for(project, network, 'stages = ["float", "fixed"]')
    project.run().assert_outcomes(failed=1)
    assert "does not compute what PyTorch does, at output 'y'" in project.failures()


def test_a_program_is_the_float_model_of_another_file(project, network):
    project.case(text=f"float_model = '{network}'\nstages = ['float', 'fixed']")
    project.run().assert_outcomes(passed=1)
    assert project.entry()["stages"]["float"]["backend"] == "pytorch"


@pytest.mark.parametrize(
    "platform",
    [
        pytest.param(f"{name}-{target}", marks=pytest.mark.toolchain(name))
        for name, target in {
            "nncase": "k230",
            "tpu-mlir": "cv181x",
            "rknn": "rk3588",
            "qnn": "htp-v75",
        }.items()
    ],
)
def test_vendors_accept_the_export(project, platform):
    weights = {"w": normal(5, 3, 3, 3), "v": normal(6, 5)}
    pytorch.write(project.path / "cnn.pt2", CNN, weights, x=normal(1, 3, 8, 8))
    text = f"model = '../../cnn.pt2'\ngolden = false\nplatforms = ['{platform}']\n"
    text += "random_samples = 4\nbisect_builds = 0"
    project.write("cases/net/case.toml", text)
    project.run().assert_outcomes(passed=1)


FULL_DISK = """
    import sys

    def refuse(event, arguments):
        if event == "open" and str(arguments[0]) == "layers.pte":
            raise OSError("no room for the second program")

    sys.addaudithook(refuse)
"""


def test_executorch_says_why_it_shows_no_layers(project, network):
    site = project.write("site/sitecustomize.py", FULL_DISK).parent
    text = f"platforms = ['executorch-xnnpack']\n[backends.csim]\nenv.PYTHONPATH = '{site}'"
    case_for(project, network, text)
    project.run().assert_outcomes(passed=1)
    assert "no room for the second program" in project.entry()["stages"]["csim"]["details"]["layers"]


def test_programs_that_cannot_be_checked_are_refused(tmp_path, network):
    noisy = pytorch.write(tmp_path / "a.pt2", "def forward(self, x): return F.dropout(x)", x=normal(1, 64))
    with pytest.raises(ModelError, match=r"draws random numbers.* Call `eval\(\)`"):
        regression.load(noisy)
    rare = pytorch.write(tmp_path / "b.pt2", "def forward(self, x): return x.digamma()", x=normal(1, 4))
    with pytest.raises(ModelError, match=r"cannot export .* to ONNX: .*digamma"):
        regression.load(rare)
    with pytest.raises(SettingsError, match="Return those tensors from `forward`"):
        regression.load(network, outputs=["linear"])
    with pytest.raises(SettingsError, match="Remove `provider`"):
        regression.load(network, backends={"float": {"provider": "azure"}}).run("float", projects.samples())
    (tmp_path / "cut.pt2").write_bytes(network.read_bytes()[:900])
    with pytest.raises(ModelError, match="cut short"):
        regression.load(tmp_path / "cut.pt2")


def test_with_no_torch_the_message_has_both_ways_to_get_it(network, tmp_path, monkeypatch):
    monkeypatch.setenv("REGRESSION_TOOLCHAINS", str(tmp_path))
    with pytest.raises(ModelError, match=r"pip install torch onnxscript.*toolchains install executorch"):
        regression.load(network)


MODULES = """
    import numpy as np, regression, torch

    torch.manual_seed(0)
    layers = torch.nn.Conv2d(1, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.Flatten(), torch.nn.Linear(64, 8)
    module = torch.nn.Sequential(*layers)
    images = torch.randn(6, 1, 6, 6)
    model = regression.load(module, calibration={"input": images})
    assert module.training
    expected = module.eval()(images).detach().numpy()[:, None]
    np.testing.assert_allclose(model.run("float", {"input": images}).floats["linear"], expected, atol=1e-5)
    np.testing.assert_allclose(model.run("fixed", {"input": images}).floats["linear"], expected, atol=0.05)
    assert [node.name for node in model.source_graph.nodes if node.op != "reshape"] == ["0", "3"]

    # Goldens depend on the file, which must not depend on the samples or on where the module was traced.
    case = regression.Case("net", model=module, shapes={"input": [1, 1, 6, 6]})
    assert case.file("model").read_bytes() == model.interface.float_program.read_bytes()
    assert torch.__file__.rpartition("/")[0].encode() not in case.file("model").read_bytes()
"""


def test_a_module_is_a_model_in_a_python_that_has_torch(project, monkeypatch):
    (packages,) = environments.folder(EXECUTORCH).glob("venv/lib/*/site-packages")
    site = project.write("site/sitecustomize.py", f"import sys; sys.path.append({str(packages)!r})")
    monkeypatch.setenv("PYTHONPATH", str(site.parent))
    monkeypatch.setenv("REGRESSION_TOOLCHAINS", str(project.path / "none"))
    subprocess.run([sys.executable, project.write("script.py", MODULES)], check=True)

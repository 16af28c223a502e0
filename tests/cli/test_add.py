import shutil
import tomllib
from pathlib import Path

import numpy as np
import onnx
import pytest
from PIL import Image

from regression import report
from regression.cli import main
from tests.support import projects

FIXTURES = Path(__file__).parents[2] / "fixtures"
REFERENCE_ONLY = ("--stages", "float,fixed")


@pytest.fixture
def project(pytester):
    for name in ("mlp", "cnn"):
        shutil.copytree(FIXTURES / f"digits_{name}", pytester.path / "my modèles" / name)
    assert main(["init"]) == 0
    return pytester


def add(name, *more):
    return main(["add", f"my modèles/{name}/model.onnx", "--inputs", f"my modèles/{name}/inputs.npz", *more])


def settings(name):
    return tomllib.loads(Path("cases", name, "case.toml").read_text(encoding="utf-8"))


def test_three_commands_give_a_green_suite_with_close_limits(project):
    assert add("mlp", "--labels", "my modèles/mlp/labels.npy") == 0
    project.runpytest_subprocess("--regression-strict").assert_outcomes(passed=2)

    case, (entry,) = settings("mlp"), report.read(Path("reports"))["cases"]
    assert case["model"] == "../../my modèles/mlp/model.onnx"
    (snr,) = (one["snr_db"] for one in entry["comparisons"] if one["reference"] == "float")
    assert 2 <= snr - case["tolerance"]["fixed"]["min_snr_db"] < 3
    assert entry["stages"]["fixed"]["accuracy"] - case["tolerance"]["fixed"]["min_accuracy"] < 0.011
    for name in ("instructions_per_sample", "ram_bytes", "flash_bytes"):
        assert (
            1.05 <= case["budgets"]["hardware"][name] / entry["stages"]["hardware"]["counters"][name] < 1.07
        )
    assert 1.05 <= case["mlf"]["max_constants_bytes"] / entry["memory"]["constants_bytes"] < 1.07


def test_an_existing_case_is_not_touched(project, capsys):
    Path("cases/mlp").mkdir()
    Path("cases/mlp/case.toml").write_text("# mine")
    assert add("mlp") == 2
    assert "is a case already" in capsys.readouterr().err
    assert Path("cases/mlp/case.toml").read_text() == "# mine"


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--inputs", "my modèles/cnn/inputs.npz"], 2, "the model's inputs are ['pixels']"),
        (["--set", "tolerance.fixed.min_snr_db=90"], 1, "The case was not added"),
        (["--set", "tolerance=3"], 2, "tolerance"),
        (["--set", "images"], 2, "--set takes"),
        (["--name", "../outside"], 2, "cannot name a case"),
        (["--cases", "my modèles"], 2, "Run `regression init` first"),
    ],
)
def test_a_case_that_cannot_be_added_leaves_nothing(project, capsys, flags, status, message):
    before = set(project.path.rglob("*"))
    assert add("mlp", "--name", "digits/new", *REFERENCE_ONLY, *flags) == status
    assert message in "".join(capsys.readouterr())
    assert set(project.path.rglob("*")) == before


def test_any_case_key_can_be_set_from_a_folder_inside_the_project(project, monkeypatch):
    monkeypatch.chdir("my modèles/cnn")
    for index, sample in enumerate(np.load("inputs.npz")["image"][:8]):
        Image.fromarray((sample[0, 0] * 255).astype(np.uint8)).save(f"{index}.png")
    assert main(["add", "model.onnx", "--inputs", "*.png", "--set", "images.std=255", *REFERENCE_ONLY]) == 0
    monkeypatch.chdir(project.path)
    assert settings("cnn")["inputs"] == "../../my modèles/cnn/*.png"
    assert settings("cnn")["images"] == {"std": 255}


def test_limits_follow_each_platform_and_output_and_keep_the_users_own(project):
    nodes = [
        onnx.helper.make_node("MatMul", ["x", "w"], ['a."b"'], name="product"),
        onnx.helper.make_node("Softplus", ['a."b"'], ["soft"], name="soft"),
        onnx.helper.make_node("Sub", ["soft", 'a."b"'], ["y"], name="rest"),
    ]
    weights = {"w": np.cos(np.arange(12, dtype=np.float32)).reshape(4, 3) * 3}
    onnx.save(projects.assemble(nodes, {"x": [1, 4]}, {'a."b"': [1, 3], "y": [1, 3]}, weights), "two.onnx")
    flags = ["--platform", "int8", "--platform", "int16x8", "--set", 'force_float=["soft"]']
    own = ["--set", "platform.int16x8.tolerance.golden.min_snr_db=33"]
    assert main(["add", "two.onnx", *flags, *own, *REFERENCE_ONLY]) == 0
    case = settings("two")
    narrow, wide = (case["platform"][name]["tolerance"] for name in ("int8", "int16x8"))
    (better,) = narrow["fixed"]["outputs"].values()
    assert better["min_snr_db"] > narrow["fixed"]["min_snr_db"]
    assert wide["fixed"]["min_snr_db"] > narrow["fixed"]["min_snr_db"]
    assert (narrow["golden"], wide["golden"]) == ({"min_snr_db": 40}, {"min_snr_db": 33})
    assert "allow_cpu_nodes" not in case


def test_files_of_one_name_become_cases_of_their_own(project):
    models = [
        "kws/model_int8.onnx",
        "vww/model_int8.onnx",
        "a/out/net.onnx",
        "b/out/net.onnx",
        "c/out/net.onnx",
    ]
    for path in map(Path, models):
        path.parent.mkdir(parents=True)
        onnx.save(projects.network(), path)
        assert main(["add", str(path), *REFERENCE_ONLY]) == 0
    names = {path.parent.name for path in Path("cases").glob("*/case.toml")}
    assert names == {"kws_int8", "vww_int8", "net", "out_net", "c_out_net"}
    assert main(["add", models[3], *REFERENCE_ONLY]) == 2


def test_a_sound_model_gets_edge_samples_and_no_warning(project, capsys):
    assert add("mlp", "--labels", "my modèles/mlp/labels.npy", "--stages", "float,fixed,csim") == 0
    assert settings("mlp")["edge_samples"] == 8
    assert "warning" not in capsys.readouterr().out.lower()


def test_no_accuracy_limit_comes_from_the_few_samples_of_an_emulator(project):
    projects.Project(project).hooks("""
        from regression.core.errors import NotApplicableError

        def pytest_regression_infer(stage, model, inputs, dump_level):
            if stage == "fixed":
                raise NotApplicableError("this toolchain has only an emulator")
            if stage == "hardware":
                return regression.Result(fixed=model.execute(inputs, dump_level), emulated=True)
    """)
    labels = np.load("my modèles/mlp/labels.npy")
    labels[101::2] = labels[0]
    np.save("harder.npy", labels)
    assert add("mlp", "--labels", "harder.npy", "--stages", "float,hardware") == 0
    assert "min_accuracy" not in settings("mlp")["tolerance"]["fixed"]


def test_samples_and_labels_that_test_little_get_a_warning(project, capsys):
    folder = Path("my modèles/mlp")
    np.save("shuffled.npy", np.random.default_rng(0).permutation(np.load(folder / "labels.npy")))
    assert add("mlp", "--labels", "shuffled.npy", *REFERENCE_ONLY) == 0
    assert "of guessing" in capsys.readouterr().out
    np.savez(folder / "inputs.npz", pixels=np.load(folder / "inputs.npz")["pixels"][[0] * 8])
    assert add("mlp", "--name", "same", *REFERENCE_ONLY) == 0
    text = " ".join(capsys.readouterr().out.split())
    assert "'pixels' is the same in all 8 samples" in text
    assert "'logits' never changes" in text
    np.savez(folder / "inputs.npz", pixels=np.load(folder / "inputs.npz")["pixels"][:1])
    assert add("mlp", "--name", "one", *REFERENCE_ONLY) == 0
    assert "There is one sample" in capsys.readouterr().out


def test_budgets_for_a_model_that_mostly_runs_on_the_host_get_a_warning(project, capsys):
    onnx.save(projects.network(), "net.onnx")
    assert main(["add", "net.onnx", "--set", 'force_float=["first", "second"]']) == 0
    assert "Only 26.5% of the multiplications" in capsys.readouterr().out


def test_a_model_that_check_fails_is_added_only_with_a_limit_of_the_users_own(project, capsys):
    onnx.save(projects.network(), "net.onnx")
    with Path("conftest.py").open("a") as conftest:
        conftest.write(
            "\nimport regression\n"
            "def pytest_regression_infer(stage, model, inputs):\n"
            "    if stage == 'fixed':\n"
            "        return regression.Result(floats={'y': model.run('float', inputs).floats['y'] / 2})\n"
        )
    assert main(["add", "net.onnx", *REFERENCE_ONLY]) == 1
    assert "--set tolerance.fixed" in capsys.readouterr().out
    assert main(["add", "net.onnx", *REFERENCE_ONLY, "--set", "tolerance.fixed.min_snr_db=5"]) == 0

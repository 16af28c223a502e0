"""A command gives the verdict that pytest gives, so the suite's hooks apply to it."""

import sys

import pytest

from regression.cli import main

BROKEN = """
    def pytest_regression_infer(stage):
        if stage == "fixed":
            raise regression.DeviceError("the simulator is broken")
"""


@pytest.fixture(autouse=True)
def _own_modules(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


@pytest.mark.parametrize(
    "command",
    [
        "check cases/net --stages fixed",
        "add cases/net/model.onnx --name other --stages float,fixed",
        "dump save cases/net --out dump.npz",
        "mutate cases/net --fault missing-clamp",
    ],
)
def test_a_hook_that_fails_under_pytest_fails_each_command(project, capsys, command):
    project.case()
    project.hooks(BROKEN)
    assert main(command.split()) != 0
    assert "the simulator is broken" in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "conftest", ["from lab_hooks import *", 'pytest_plugins = ["pytester", "lab_hooks"]']
)
def test_hooks_that_a_conftest_only_brings_in_apply_too(project, capsys, conftest):
    project.case(stages=["fixed"])
    project.write("lab_hooks.py", "    import regression\n" + BROKEN)
    project.write("conftest.py", conftest)
    assert main(["check", "cases/net"]) == 1
    assert "the simulator is broken" in capsys.readouterr().out


def test_a_skip_inside_a_hook_warns_and_fails_a_strict_check(project, capsys):
    project.case(stages=["fixed", "csim"])
    project.tamper("csim", 'pytest.skip("no licence today")')
    assert main(["check", "cases/net"]) == 0
    assert "no licence today" in capsys.readouterr().out
    assert main(["check", "cases/net", "--strict"]) == 1


def test_a_hook_that_only_pytest_registers_fails_a_strict_check(project, capsys):
    project.case(stages=["float", "fixed"])
    project.hooks("""
        class Simulator:
            def pytest_regression_infer(self, stage):
                raise regression.DeviceError("the simulator is broken")

        def pytest_configure(config):
            config.pluginmanager.register(Simulator())
    """)
    project.run().assert_outcomes(failed=1)
    assert main(["check", "cases/net", "--strict"]) == 1
    assert "The hooks of Simulator in" in capsys.readouterr().out


def test_a_bare_model_belongs_to_no_suite(project):
    project.case()
    project.hooks(BROKEN)
    assert main(["check", "cases/net/model.onnx", "--stages", "fixed"]) == 0


def test_a_conftest_that_cannot_be_imported_is_named(project, capsys):
    project.case()
    project.hooks("import a_module_that_is_not_there")
    assert main(["check", "cases/net"]) == 2
    assert "conftest.py cannot be imported" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("pyproject.toml", '[tool.pytest.ini_options]\npythonpath = ["lab"]'),
        ("pytest.ini", "[pytest]\npythonpath = lab"),
        ("tox.ini", "[pytest]\npythonpath = lab"),
    ],
)
def test_a_conftest_can_import_from_pytests_pythonpath(project, capsys, name, text):
    project.case(stages=["fixed"])
    project.write(name, text)
    project.write("lab/bench_hooks.py", "    import regression\n" + BROKEN)
    project.hooks("from bench_hooks import *")
    assert main(["check", "cases/net"]) == 1
    assert "the simulator is broken" in capsys.readouterr().out


def test_hooks_that_pytest_would_never_call_are_an_error(project, capsys):
    project.case(stages=["fixed"])
    project.write("cases/net/conftest.py", "def pytest_regression_infer(stage): ...")
    assert main(["check", "cases/net"]) == 2
    assert "inside a case folder" in capsys.readouterr().err


def test_a_project_file_beside_the_model_does_not_hide_the_suites_hooks(project):
    project.case(stages=["fixed"])
    project.write("cases/net/pyproject.toml", "")
    project.hooks(BROKEN)
    assert main(["check", "cases/net"]) == 1


def test_check_applies_the_hooks_of_a_plugin_that_addopts_names(project, capsys):
    project.write("pyproject.toml", '[tool.pytest.ini_options]\npythonpath = ["lab"]\naddopts = "-p my_lab"')
    project.write(
        "lab/my_lab.py",
        """
        import regression

        def pytest_regression_infer(stage):
            if stage == "fixed":
                raise regression.DeviceError("the lab is closed")
        """,
    )
    assert main(["check", str(project.case(stages=["fixed"]))]) == 1
    assert "the lab is closed" in capsys.readouterr().out


@pytest.fixture
def install(project, monkeypatch):
    """A package whose module is an entry point of a group."""

    def write(group, name, source):
        project.write(f"site/{name}.py", "    import regression\n" + source)
        project.write(f"site/{name}-1.dist-info/METADATA", f"Name: {name}\nVersion: 1\n")
        project.write(f"site/{name}-1.dist-info/entry_points.txt", f"[{group}]\nlab = {name}\n")
        monkeypatch.syspath_prepend(project.path / "site")

    return write


@pytest.mark.parametrize(
    ("variables", "status"),
    [
        ({}, 1),
        ({"PYTEST_ADDOPTS": "-p no:lab"}, 0),
        ({"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}, 0),
        ({"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "-p lab"}, 1),
        ({"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_PLUGINS": "lab_plugin"}, 1),
    ],
)
def test_an_installed_pytest_plugin_counts_where_pytest_loads_it(
    project, install, monkeypatch, variables, status
):
    project.case(stages=["float", "fixed"])
    install("pytest11", "lab_plugin", BROKEN)
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert project.run("--regression-strict").ret == status
    assert main(["check", "cases/net", "--strict"]) == status


def test_an_installed_hook_answers_before_a_conftests(project, install):
    project.case(stages=["float", "fixed"])
    install("regression", "lab_backend", BROKEN)
    project.hooks("""
        def pytest_regression_infer(stage, model, inputs):
            if stage == "fixed":
                return regression.Result(fixed=model.execute(inputs))
    """)
    assert project.run().ret == main(["check", "cases/net"]) == 1

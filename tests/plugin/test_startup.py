"""What a run loads and does before its first case."""

import json

# Each is needed only to build, to read another kind of file, or to explain or record a change.
HEAVY = [
    *("onnx", "onnxruntime", "tvm", "ai_edge_litert", "ml_dtypes", "ziglang", "unicorn", "elftools"),
    *(
        "PIL",
        "soundfile",
        "pygments.lexers.c_cpp",
        "urllib.request",
        "tomlkit",
        "tqdm",
        "psutil",
        "serial",
        "pydantic",
    ),
    *("regression.cli", "regression.campaigns", "regression.formats.dumps", "regression.frontends.tflite"),
    *("regression.diagnose.pipeline", "regression.diagnose.explainers", "regression.diagnose.cutting"),
    *("regression.toolchains.builtin.codegen", "regression.toolchains.builtin.calibration"),
    *("regression.formats.layouts", "regression.formats.mlf.unpack", "regression.graph.lowering"),
    *("regression.toolchains.adapter", "regression.toolchains.vendors", "regression.toolchains.command"),
    *("regression.verdict.checks.refresh", "regression.verdict.checks.advice"),
    "regression.report.fingerprint",
    *(f"regression.report.{name}" for name in ("history", "past", "figures", "side_by_side", "merge")),
]


def test_a_green_rerun_loads_no_heavy_module_and_collects_garbage_while_it_tests(project):
    project.case(golden=True)
    project.run("--regression-update", only=None).assert_outcomes(passed=2)
    project.hooks("""
        import gc, json, pathlib, sys

        def pytest_runtest_call():
            assert gc.isenabled()

        def pytest_unconfigure():
            pathlib.Path("modules.json").write_text(json.dumps(list(sys.modules)))
    """)
    project.run(only=None, fresh=True).assert_outcomes(passed=2)
    assert set(project.statuses().values()) == {"ran"}
    assert set(json.loads((project.path / "modules.json").read_text())) & set(HEAVY) == set()

"""A detector of coloured squares, from the example, beside pycocotools."""

import json
import pickle
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval

from regression.cli import main
from regression.targets.native.simulation import Simulator
from regression.toolchains.standard import lanes
from regression.verdict import spread

EXAMPLE = Path(__file__).parents[3] / "examples/detector"
TWO = 'stages = ["float", "fixed"]\n'
SAVING = """
    import pickle, pathlib
    def metrics(answers, labels):
        with pathlib.Path(__file__).with_name("answers.pickle").open("ab") as file:
            pickle.dump((answers, labels), file)
        return {"boxes": sum(map(len, answers))}
"""


def detector(project, top="", bottom="", **replaced):
    folder = shutil.copytree(EXAMPLE, project.path / "cases/net", dirs_exist_ok=True)
    text = (EXAMPLE / "case.toml").read_text()
    for old, new in replaced.items():
        text = text.replace(old, new)
    project.write("cases/net/case.toml", TWO + top + "\n" + text + bottom)
    return folder


def saved_answers(folder):
    """Those of float, and then those of fixed."""
    with (folder / "answers.pickle").open("rb") as file:
        return [pickle.load(file) for _ in range(2)]


def by_pycocotools(truth, rows_by_image):
    categories, truth = (
        sorted(each["id"] for each in json.loads(truth.read_text())["categories"]),
        COCO(truth),
    )
    found = [
        {
            "image_id": image,
            "category_id": categories[int(index)],
            "bbox": [x, y, r - x, b - y],
            "score": score,
        }
        for image, rows in enumerate(rows_by_image)
        for x, y, r, b, score, index in rows.tolist()
    ]
    evaluation = COCOeval(truth, truth.loadRes(found), "bbox")
    evaluation.evaluate()
    evaluation.accumulate()
    evaluation.summarize()
    return {"map": evaluation.stats[0], "map50": evaluation.stats[1]}


# A photo of 128 by 96 in an input of 64 by 64.
TO_PIXELS = {
    "stretch": lambda corners: corners * [128, 96, 128, 96],
    "crop": lambda corners: corners * 96 + [16, 0, 16, 0],
    "letterbox": lambda corners: (corners * 128 - [0, 16, 0, 16]).clip(0, [128, 96, 128, 96]),
}


@pytest.mark.parametrize("fit", TO_PIXELS)
def test_map_is_that_of_pycocotools_however_the_photo_is_fitted(project, fit):
    folder = detector(project, 'metrics = "score.py"', letterbox=fit)
    project.write("cases/net/score.py", SAVING)
    truth = json.loads((folder / "instances.json").read_text())
    truth["annotations"][3]["iscrowd"] = 1
    truth["categories"].reverse()
    (folder / "instances.json").write_text(json.dumps(truth))
    project.run()
    for stage, (answers, _) in zip(("float", "fixed"), saved_answers(folder), strict=True):
        rows = [np.column_stack([TO_PIXELS[fit](each[:, :4]), each[:, 4:]]) for each in answers]
        measured, expected = (
            project.entry()["stages"][stage]["metrics"],
            by_pycocotools(folder / "instances.json", rows),
        )
        assert expected["map50"] > 0.2
        assert {name: measured[name] for name in expected} == pytest.approx(expected, abs=1e-9)
        assert measured["boxes"] == sum(map(len, rows))


def test_yolo_text_files_give_the_map_of_the_coco_file(project):
    folder = detector(project)
    assert project.run("--regression-strict").ret == 0
    expected = project.entry()["stages"]["fixed"]["metrics"]
    (folder / "boxes").mkdir()
    for box in json.loads((folder / "instances.json").read_text())["annotations"]:
        x, y, width, height = np.divide(box["bbox"], [128, 96, 128, 96])
        with (folder / f"boxes/{box['image_id']:02}.txt").open("a") as file:
            file.write(f"{box['category_id'] - 1} {x + width / 2} {y + height / 2}\t{width} {height}\r\n\n")
    project.write("cases/net/boxes/classes.txt", "red\ngreen\nblue\n")
    detector(project, **{'"instances.json"': '"boxes"'})
    assert project.run().ret == 0
    assert project.entry()["stages"]["fixed"]["metrics"] == pytest.approx(expected, abs=2e-3)
    project.write("cases/net/boxes/00.txt", "0 64 48 20 20")
    assert project.run().ret == 1
    assert "00.txt, line 1" in project.failures()


def test_a_letterbox_has_grey_bars_around_the_whole_photo(project):
    detector(project)
    project.write(
        "cases/test_own.py",
        """
        def test_own(model_case):
            pixels = model_case.inputs["image"][0, 0] * 255
            bars = (abs(pixels - 114) < 0.01).all(axis=(0, 2))
            assert bars.tolist() == [True] * 8 + [False] * 48 + [True] * 8
        """,
    )
    project.run(only="test_own").assert_outcomes(passed=1)


@pytest.mark.parametrize("samples", [1, 24])
@pytest.mark.parametrize("labels", ["labels", "# labels"])
def test_a_detector_whose_scores_are_all_zero_fails_on_any_set(project, labels, samples):
    detector(project, labels=labels)
    project.tamper("fixed", 'result.fixed["head"][:, :, 4:] = result.quantization["head"].zero_point')
    assert project.run(f"--regression-samples={samples}").ret == 1
    assert "agreement is 0 " in project.failures()


def test_the_page_shows_what_was_lost_unless_pictures_are_off(project):
    detector(project)
    project.tamper("fixed", 'result.fixed["head"][:, :, 6] = result.quantization["head"].zero_point')
    assert project.run().ret == 1
    assert "map fell by" in project.failures()
    task = project.entry()["task"]
    assert (task["by_class"][0]["name"], task["by_class"][0]["after"]) == ("blue", 0)
    assert "lost blue" in task["samples"][0]["change"]
    assert {box["text"][:4] for box in task["samples"][0]["boxes"] if box["kind"] == "lost"} == {"blue"}
    page = project.path / "reports/index.html"
    assert "data:image/jpeg" in page.read_text()
    assert page.stat().st_size < 200_000
    detector(project, "pictures = false")
    project.run()
    assert all("base64," not in path.read_text() for path in page.parent.glob("*.*"))


def test_a_lost_class_of_boxes_fails_within_the_limit_on_agreement(project):
    detector(project, bottom="[tolerance.fixed.metrics]\nagreement.min = 0.1", labels="# labels")
    project.tamper("fixed", 'result.fixed["head"][:, :, 6] = result.quantization["head"].zero_point')
    assert project.run().ret == 1
    assert "it loses class 2 (" in project.failures()


def test_the_snr_is_shown_and_judged_only_where_it_is_stated(project):
    detector(project)
    # Cells with no object have boxes that nobody reads.
    empty = "head[:, :, 4:].max(axis=2, keepdims=True) < -110"
    project.tamper("fixed", f'head = result.fixed["head"]; np.copyto(head[:, :, :2], -128, where={empty})')
    assert project.run("--regression-strict").ret == 0
    assert project.entry()["comparisons"][0]["snr_db"] < 5
    detector(project, bottom="[tolerance.fixed]\nmin_snr_db = 15")
    assert project.run().ret == 1
    assert "below min_snr_db = 15" in project.failures()


@pytest.mark.parametrize(("score", "status"), [(0.305, 0), (0.7, 1)])
def test_a_box_near_the_threshold_is_no_lost_object(project, score, status):
    source = f"""
        def boxes(outputs):
            in_float = len(set(outputs["head"].ravel().tolist())) > 256
            doubtful = [[0.1 * n, 0.5, 0.1 * n + 0.1, 0.6, {score}, 0] for n in range(4)]
            return [[0, 0, 0.3, 0.3, 0.9, 1], [0.5, 0, 1, 0.3, 0.3, 2], *(doubtful if in_float else [])]
    """
    detector(project, labels="# labels", yolov8="decode.py:boxes")
    project.write("cases/net/decode.py", source)
    assert project.run().ret == status


@pytest.mark.parametrize(
    ("returned", "message"),
    [
        ("[[10, 10, 30, 30, 0.9, 0]]", "as pixels would"),
        ("[[0, 0, 1, 1, 0.9]]", "shape [1, 5]"),
        ("[[0, 0, 1, 1, 2, 0.9]]", "no whole number"),
        ("[]", "float finds nothing"),
        ("None", "NoneType"),
        ("outputs['y']", "failed on sample 0 of float: KeyError('y'). The outputs are ['head']"),
    ],
)
def test_a_wrong_postprocess_is_named(project, returned, message):
    detector(project, yolov8="decode.py")
    project.write("cases/net/decode.py", f"def postprocess(outputs):\n    return {returned}")
    assert project.run().ret == 1
    assert message in project.failures()
    assert len(project.entry()["failures"]) == 1


def test_a_photo_that_the_labels_lack_is_refused(project):
    folder = detector(project)
    Image.new("RGB", (8, 8)).save(folder / "photos/other.png")
    assert project.run().ret == 1
    assert "lists no image named like" in project.failures()


def test_a_golden_keeps_the_measures_and_a_refresh_lists_the_changed_answers(project):
    loose = "[tolerance.fixed.metrics]\nmap.min = 0\nagreement.min = 0\n"
    limit = "[tolerance.golden]\nmin_snr_db = 0\nmetrics.map.max_drop = 0.01"
    detector(project, bottom=loose + limit, false="true")
    assert project.run("--regression-update").ret == project.run("--regression-strict").ret == 0
    project.tamper("fixed", 'result.fixed["head"][3, :, 4:] = -128 if len(inputs["image"]) > 3 else 0')
    assert project.run().ret == 1
    assert "fixed against its golden: map fell by" in project.failures()
    assert project.run("--regression-update").ret == 1
    assert "fixed map fell from" in project.failures()
    result = project.run("--regression-update", "--regression-accept")
    result.stdout.fnmatch_lines(["*| map 0.* -> 0.*", "- fixed: sample 3 (03.png): lost *"])
    assert len(project.entry()["golden"]["flipped"]) == 1
    assert project.run("--regression-strict").ret == 0


def test_add_proposes_limits_on_the_measures(project, capsys):
    shutil.copytree(EXAMPLE, project.path / "data")
    flags = "--inputs data/photos --labels data/instances.json --task detection --postprocess yolov8"
    flags += ' --stages float,fixed --name net --set images.std=255 --set images.fit="letterbox"'
    assert main(["add", "data/model.onnx", *flags.split()]) == 0
    text = (project.path / "cases/net/case.toml").read_text()
    assert all(key in text for key in ("metrics.map]", "max_drop", "metrics.agreement]"))
    assert "min_snr_db" not in text
    assert project.run("--regression-strict").ret == 0


def test_the_example_runs_and_is_what_its_script_makes(tmp_path, capsys):
    made = runpy.run_path(str(EXAMPLE / "make.py"))
    assert made["write_photos"](tmp_path, 24) == json.loads((EXAMPLE / "instances.json").read_text())
    assert main(["check", str(EXAMPLE), "--strict", "--stages", "float,fixed,csim"]) == 0
    assert "(map 0.8" in capsys.readouterr().out


def test_csim_carries_a_large_set_only_while_it_equals_fixed(project, monkeypatch):
    monkeypatch.setattr(spread, "_OWN_MACS", 0)
    monkeypatch.setattr(spread, "_LEAST_OWN_SAMPLES", 4)
    monkeypatch.setattr(lanes, "_LEAST_MACS_IN_A_SLICE", 1)
    case = detector(project) / "case.toml"
    case.write_text(case.read_text().replace('"fixed"]', '"fixed", "csim"]'))
    project.run("--regression-samples=fixed=all")
    whole = project.entry()
    result = project.run("--regression-strict")
    result.stdout.fnmatch_lines(["net-int8*passed*csim ran 20 of 24 samples*bit-true*"])
    assert project.entry()["stages"]["fixed"]["metrics"] == whole["stages"]["fixed"]["metrics"]
    assert [each["elements"] // (7 * 256) for each in project.entry()["comparisons"]] == [24, 4]

    run = Simulator.__call__
    wrong = lambda *arguments: {name: codes // 2 for name, codes in run(*arguments).items()}  # noqa: E731
    monkeypatch.setattr(Simulator, "__call__", wrong)
    assert project.run().ret == 1
    assert project.failed_boundaries() == {("fixed", "csim")}
    assert project.entry()["stages"]["fixed"]["metrics"] == whole["stages"]["fixed"]["metrics"]


def test_with_no_labels_the_answers_of_float_are_the_truth(project):
    limit = "[tolerance.fixed.metrics]\nmap50.min = 0.9"
    folder = detector(project, 'metrics = "score.py"', limit, labels="# labels")
    project.write("cases/net/score.py", SAVING)
    assert project.run("--regression-strict").ret == 0
    assert project.entry()["stages"]["float"]["metrics"]["map"] == pytest.approx(1)
    (in_float, _), (_, labels) = saved_answers(folder)
    assert all(map(np.array_equal, in_float, labels))
    project.tamper("fixed", 'result.fixed["head"][:, :, 6] = result.quantization["head"].zero_point')
    assert project.run().ret == 1
    assert "map50 fell by" in project.failures()

"""Classes, masks and vectors beside scikit-learn, the verdict on them, and measures of a user's own."""

import numpy as np
import pytest
from onnx import helper
from PIL import Image
from sklearn import metrics

from regression.verdict.tasks import intervals
from tests.support.projects import assemble

TWO = ["float", "fixed"]
ANY_SNR = "[tolerance.fixed]\nmin_snr_db = -99\n"


def passing_through(project, values, text, changed=None, **options):
    """A model whose output is its input. `changed` is what its `fixed` stage gives instead."""
    shape = list(values.shape[1:])
    model = assemble(
        [helper.make_node("Mul", ["x", "one"], ["y"])], {"x": shape}, {"y": shape}, {"one": np.float32(1)}
    )
    folder = project.case(text=text, model=model, **{"stages": TWO} | options)
    np.savez(folder / "inputs.npz", x=values.astype("f"))
    if changed is not None:
        np.save(folder / "changed.npy", changed.astype("f"))
        project.hooks("""
            def pytest_regression_infer(stage, model, inputs):
                if stage == "fixed":
                    values = np.load(model.base / "changed.npy")
                    return regression.Result(floats={"y": values[: len(inputs["x"])]})
        """)
    return folder


def classifier(project, count, flips, text):
    labels = np.arange(count) % 4
    found = np.where(np.arange(count) < flips, (labels + 1) % 4, labels)
    folder = passing_through(project, np.eye(4)[labels][:, None], text, np.eye(4)[found][:, None])
    np.save(folder / "labels.npy", labels)
    return labels, found


def measured(project, stage="fixed"):
    return project.entry()["stages"][stage]["metrics"]


@pytest.mark.parametrize("task", ['task = "classification"\n', ANY_SNR])
@pytest.mark.parametrize(
    ("count", "flips", "status", "warns"),
    [(400, 4, 0, None), (400, 16, 1, False), (12, 1, 0, True), (2, 2, 1, False)],
)
def test_a_drop_in_accuracy_fails_unless_it_is_small_or_chance(project, task, count, flips, status, warns):
    labels, found = classifier(project, count, flips, 'labels = "labels.npy"\n' + task)
    result = project.run("--regression-strict")
    assert result.ret == status
    assert measured(project)["accuracy"] == metrics.accuracy_score(labels, found)
    result.stdout.fnmatch_lines([f"net-int8 *(accuracy 1.000) *(accuracy {1 - flips / count:.3f}*"])
    assert warns in (None, "too few to tell" in str(project.entry()["warnings"]))
    assert ("95% interval" in project.failures()) == bool(status)


def test_a_classifier_has_a_confusion_matrix_and_a_recall_by_class(project):
    labels, found = classifier(project, 40, 3, 'labels = "labels.npy"\ntask = "classification"')
    project.run()
    task = project.entry()["task"]
    assert task["confusion"]["counts"] == metrics.confusion_matrix(labels, found).tolist()
    recalls = [each["after"] for each in sorted(task["by_class"], key=lambda each: each["name"])]
    assert recalls == metrics.recall_score(labels, found, average=None).tolist()
    assert "accuracy 1.000 -> 0.925" in (project.path / "reports/summary.md").read_text().replace("&gt;", ">")


@pytest.mark.parametrize(("yes", "no"), [(0.6, 0.4), (0.3, -2.5)], ids=["probability", "logit"])
def test_a_rare_yes_that_is_never_given_fails_though_most_decisions_agree(project, yes, no):
    scores = np.where(np.arange(200) % 25 == 0, yes, no).reshape(-1, 1, 1)
    passing_through(project, scores, 'task = "classification"', np.full_like(scores, no))
    assert project.run().ret == 1
    assert measured(project) == {"agreement": 0.96}
    assert "the same answer" in project.failures()


@pytest.mark.parametrize(
    ("text", "size", "status"),
    [
        ('task = "classification"', 5, 1),
        ('task = "classification"', 3, 0),
        ('task = "classification"\ntolerance.fixed.metrics.agreement.min = 0.95', 5, 1),
        ('task = "classification"\ntolerance.fixed.metrics.agreement.min = 0', 5, 0),
        ('labels = "labels.npy"', 5, 1),
        ('labels = "labels.npy"\ntolerance.fixed.min_accuracy = 0.95', 5, 1),
    ],
)
def test_a_small_class_that_is_lost_fails_by_name(project, text, size, status):
    classes = np.where(np.arange(500) < size, 3, np.arange(500) % 3)
    text += '\nclasses = ["up", "down", "left", "stop"]'
    folder = passing_through(project, np.eye(4)[classes], text, np.eye(4)[classes % 3])
    np.save(folder / "labels.npy", classes)
    assert project.run("--regression-strict").ret == status
    assert ("it loses stop (5 of float's 5 samples)" in project.failures()) == bool(status)
    assert ("it loses stop (3 of" in str(project.entry()["warnings"])) == (size == 3)


def test_one_lost_class_among_many_in_masks_fails(project):
    masks = np.tile(np.arange(256).reshape(16, 16) // 16, (6, 1, 1, 1))
    passing_through(project, masks, 'task = "segmentation"', np.where(masks == 9, 8, masks))
    assert project.run().ret == 1
    assert measured(project)["agreement"] > 0.9
    assert "it loses class 9 (6 of float's 6 masks)" in project.failures()


@pytest.mark.parametrize(("spoilt", "status"), [("z", 1), ("y", 0)])
def test_an_output_that_postprocess_ignores_keeps_its_default_snr(project, spoilt, status):
    nodes = [helper.make_node("Relu", ["x"], ["y"]), helper.make_node("Add", ["x", "x"], ["z"])]
    model = assemble(nodes, {"x": [1, 4]}, {"y": [1, 4], "z": [1, 4]})
    project.case(text='task = "embedding"\npostprocess = "own.py"', model=model, stages=TWO)
    project.write("cases/net/own.py", "def postprocess(outputs):\n    y, z = outputs.values()\n    return y")
    project.tamper(
        "fixed", f'result = regression.Result(floats=result.floats); result.floats["{spoilt}"] /= 2'
    )
    assert project.run().ret == status
    assert ("output 'z': SNR is" in project.failures()) == bool(status)


def test_an_answer_of_the_wrong_form_is_named_when_the_model_has_several_outputs(project):
    nodes = [helper.make_node("Relu", ["x"], ["y"]), helper.make_node("Add", ["x", "x"], ["z"])]
    model = assemble(nodes, {"x": [1, 4]}, {"y": [1, 4], "z": [1, 4]})
    project.case(text='task = "embedding"\npostprocess = "own.py"', model=model, stages=TWO)
    project.write("cases/net/own.py", "def postprocess(outputs):\n    return dict(outputs)")
    assert project.run().ret == 1
    assert "What `postprocess` returned for sample 0 of float does not fit the task" in project.failures()


def test_a_stated_limit_that_chance_may_have_broken_fails_a_strict_run(project):
    text = 'labels = "labels.npy"\ntask = "classification"\ntolerance.fixed.metrics.accuracy.max_drop = 0.01'
    classifier(project, 30, 1, text)
    assert (project.run().ret, project.run("--regression-strict").ret) == (0, 1)


@pytest.mark.parametrize(("flips", "status"), [(1, 0), (4, 1)])
def test_on_a_part_of_the_samples_only_a_collapse_breaks_a_level(project, flips, status):
    classifier(project, 40, flips, 'task = "classification"\ntolerance.fixed.metrics.agreement.min = 0.95')
    assert project.run("--regression-samples=4").ret == status
    assert "is for all 40 samples" in str(project.entry()["warnings"])


@pytest.mark.parametrize("layout", ["nchw", "nhwc"])
def test_miou_is_that_of_scikit_learn_at_the_size_of_the_masks(project, layout):
    random = np.random.default_rng(0)
    scores = random.random((6, 1, 3, 8, 12))
    changed = scores + random.normal(0, 0.01, scores.shape)
    axes = (0, 1, 2, 3, 4) if layout == "nchw" else (0, 1, 3, 4, 2)
    text = 'task = "segmentation"\nlabels = "masks"'
    folder = passing_through(project, scores.transpose(axes), text, changed.transpose(axes))
    found = changed.astype("f").argmax(axis=2)[:, 0].repeat(2, axis=1).repeat(2, axis=2)
    truth = np.where(random.random(found.shape) < 0.2, random.choice([0, 1, 255], found.shape), found)
    (folder / "masks").mkdir()
    for number, mask in enumerate(truth):
        Image.fromarray(mask.astype("u1")).save(folder / f"masks/{number * 3}.png")
    assert project.run().ret == 0
    known = truth != 255
    assert measured(project)["miou"] == pytest.approx(
        metrics.jaccard_score(truth[known], found[known], average="macro")
    )
    masks = (values.astype("f").argmax(axis=2).ravel() for values in (scores, changed))
    assert measured(project)["agreement"] == pytest.approx(metrics.jaccard_score(*masks, average="macro"))
    assert len(project.entry()["task"]["samples"][0]["masks"]) == 3


@pytest.mark.parametrize("fit", ["stretch", "crop", "letterbox"])
def test_a_black_and_white_mask_is_mapped_back_to_its_photo(project, fit):
    text = 'task = "segmentation"\nlabels = "masks"\n'
    text += f'images = {{ std = 255, fit = "{fit}", resample = "nearest" }}'
    folder = passing_through(project, np.zeros((1, 1, 1, 16, 16)), text)
    case = folder / "case.toml"
    case.write_text(case.read_text().replace("inputs.npz", "photos"))
    for name, box in {"a": (24, 8, 40, 20), "b": (16, 0, 32, 32)}.items():
        photo = Image.new("L", (64, 32))
        photo.paste(255, box)
        for place in ("photos", "masks"):
            (folder / place).mkdir(exist_ok=True)
            photo.save(folder / place / f"{name}.png")
    assert project.run().ret == 0
    assert measured(project) == {"miou": 1, "agreement": 1}


def test_a_small_object_that_is_lost_is_not_hidden_by_its_background(project):
    scores = np.zeros((4, 1, 1, 32, 32))
    scores[..., :2, :2] = 0.9
    passing_through(project, scores, 'task = "segmentation"', scores / 2)
    assert project.run().ret == 1
    assert "class 1 overlaps by 0.000" in project.failures()


@pytest.mark.parametrize(("noise", "status"), [(0.1, 0), (0.4, 1)])
def test_an_embedding_is_judged_by_its_cosine_after_pooling(project, noise, status):
    random = np.random.default_rng(0)
    tokens = random.normal(size=(20, 1, 4, 32))
    changed = tokens + random.normal(0, noise, tokens.shape)
    changed[:, :, 1:] = 0
    passing_through(project, tokens, 'task = "embedding"\npostprocess = "pool.py:first"', changed)
    source = """
        def first(outputs, inputs):
            assert inputs["x"].shape == (1, 4, 32)
            return outputs["y"][0, 0]
    """
    project.write("cases/net/pool.py", source)
    assert project.run("--regression-strict").ret == status
    cosines = metrics.pairwise.cosine_similarity(tokens[:, 0, 0], changed[:, 0, 0]).diagonal()
    assert measured(project)["agreement"] == pytest.approx(cosines.mean())


@pytest.mark.parametrize(
    ("length", "text", "status"),
    [(1, "", 1), (0.01, "", 0), (1, "tolerance.fixed.metrics.agreement.min = 0", 0)],
)
def test_one_ruined_embedding_in_a_hundred_fails(project, length, text, status):
    vectors = np.random.default_rng(0).normal(size=(100, 1, 32))
    vectors[70] *= length
    changed = vectors.copy()
    changed[70] = np.roll(vectors[70], 1)
    passing_through(project, vectors, f'task = "embedding"\n{text}', changed)
    assert project.run().ret == status
    assert ("it loses sample 70 (cosine" in project.failures()) == bool(status)
    assert measured(project)["agreement"] > 0.98


def test_an_output_that_is_only_state_has_no_default_snr(project):
    nodes = [helper.make_node("Relu", ["x"], ["y"]), helper.make_node("Add", ["x", "h"], ["next"])]
    model = assemble(nodes, {"x": [1, 4], "h": [1, 4]}, {"y": [1, 4], "next": [1, 4]})
    project.tamper("fixed", 'result.fixed["next"][:] = 0')
    project.case(text='state.h = "next"', model=model, stages=TWO)
    assert project.run("--regression-strict").ret == 0
    project.case(
        text='state.h = "next"\ntolerance.fixed.outputs.next.min_snr_db = 15', model=model, stages=TWO
    )
    assert project.run().ret == 1


@pytest.mark.parametrize(
    ("shape", "hint"), [((1, 40, 4), "in another order"), ((1, 3, 8, 8), 'task = "segmentation"')]
)
def test_with_no_task_a_failure_says_which_would_judge_better(project, shape, hint):
    values = np.random.default_rng(0).normal(size=(4, *shape))
    passing_through(project, values, "", values[:, :, ::-1])
    assert project.run().ret == 1
    assert hint in project.failures()


WORDS = """
    def read(outputs):
        return "abcd"[outputs["y"].argmax()]
    def score(answers, labels):
        return {"word_errors": sum(a != b for a, b in zip(answers, labels)) / len(labels)}
"""


@pytest.mark.parametrize(
    ("limit", "message"),
    [
        ("word_errors = { max = 0.3, max_rise = 0.3 }", None),
        ("word_errors.max = 0.2", "word_errors rose by 0.25, from 0 to 0.25 on 40 samples, above max = 0.2"),
        ("word_errors.max_rise = 0.01", "(95% interval"),
        ("word_error.max = 1", "Did you mean 'word_errors'"),
        ("speed.max = 1", "'speed', which nothing measured"),
    ],
)
def test_a_measure_of_your_own_has_limits_with_no_task(project, limit, message):
    text = 'labels = "words.txt"\npostprocess = "own.py:read"\nmetrics = "own.py:score"\n'
    labels = np.arange(40) % 4
    found = np.where(np.arange(40) % 10 < 3, (labels + 1) % 4, labels)
    found[[0, 1]] = labels[[0, 1]]
    passing_through(project, np.eye(4)[labels], f"{text}{ANY_SNR}metrics.{limit}", np.eye(4)[found])
    project.write("cases/net/own.py", WORDS)
    project.write("cases/net/words.txt", "\n".join("abcd"[label] for label in labels))
    result = project.run(only=None)
    assert result.ret == bool(message)
    assert (message or "") in project.failures()
    assert measured(project) == {"word_errors": 0.25}
    result.stdout.fnmatch_lines(["net-int8 *(word_errors 0.250)*"])


@pytest.mark.parametrize(
    ("value", "options", "status"),
    [(5.5, [], 0), (7, [], 1), (5.5, ["-n", "2"], 0)],
    ids=["within", "beyond", "workers"],
)
def test_a_figure_that_a_test_records_has_limits_and_a_place(project, value, options, status):
    project.case(text="tolerance.fixed.metrics.delay = { max = 10, max_rise = 1 }", stages=TWO)
    source = f"""
        def test_delay(model_case):
            model_case.record("float", "delay", 5)
            model_case.record("fixed", "delay", {value})
    """
    project.write("cases/test_own.py", source)
    assert project.run("--regression-strict", *options, only=None).ret == status
    assert (measured(project, "float"), measured(project)) == ({"delay": 5}, {"delay": value})
    assert project.entry()["lower_is_better"] == ["delay"]
    assert ("beyond max_rise = 1" in project.failures()) == bool(status)
    assert project.run("--regression-strict", only="test_inference").ret == 0


@pytest.mark.parametrize("file", ["test_a_first.py", "test_z_last.py"])
def test_a_golden_keeps_a_recorded_figure_that_the_case_holds_to_it(project, file):
    project.case(text="tolerance.golden.metrics.delay.max_rise = 1", stages=TWO, golden=True)

    def run(delay, *options):
        project.write(
            f"cases/{file}", f'def test_delay(model_case): model_case.record("fixed", "delay", {delay})'
        )
        return project.run("--regression-strict", *options, only=None)

    assert run(5, "--regression-update").ret == run(5.5).ret == 0
    assert run(7.25).ret == 1
    assert "fixed against its golden: delay rose by 2.25" in project.failures()
    run(7.125, "--regression-update").stdout.fnmatch_lines(["*| updated | fixed delay: 5 -> 7.125 *"])
    assert run(8).ret == 0
    (project.path / "cases" / file).unlink()
    assert project.run(only=None).ret == 1
    assert "golden has a limit on 'delay', which nothing measured" in project.failures()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('task = "detection"', "needs `postprocess`"),
        ('postprocess = "yolov8"', 'Set task = "detection"'),
        ('postprocess = "own.py"', "nothing reads"),
        ('task = "detection"\npostprocess = "yolov9"', "one of 'yolov5'"),
        ('task = "detection"\npostprocess = "ssd"', "whose input is an image"),
        ('metrics = "absent.py:score"', "does not exist"),
        ("tolerance.fixed.metrics.map.min = 0.5", "Give the case a `task`"),
        ("tolerance.fixed.metrics.map = {}", "it limits nothing"),
    ],
)
def test_keys_that_do_not_fit_are_refused(project, text, message):
    project.case(text=text, stages=TWO)
    assert project.run().ret == 1
    assert message in project.failures()


def test_the_intervals_hold_the_truth_95_times_in_100():
    random, held = np.random.default_rng(0), np.zeros(3)
    for _ in range(400):
        lost, won, _ = random.multinomial(100, [0.08, 0.03, 0.89])
        values = random.normal(size=40)
        mean = lambda some, values=values: {"mean": values[some].mean()}  # noqa: E731
        found = (
            intervals.of_share(lost, 100),
            intervals.of_paired_drop(lost, won, 100),
            intervals.by_jackknife(mean, range(40), 10)["mean"],
        )
        held += [low <= truth <= high for (low, high), truth in zip(found, (0.08, 0.05, 0), strict=True)]
    assert held / 400 == pytest.approx([0.95] * 3, abs=0.03)


def test_an_answer_of_255_is_a_class_like_any_other(project):
    scores = np.zeros((4, 1, 8, 8))
    scores[..., :4, :4] = 0.9
    passing_through(project, scores, 'task = "segmentation"\npostprocess = "mask.py:white"', scores / 2)
    project.write("cases/net/mask.py", 'def white(outputs):\n    return (outputs["y"][0] > 0.5) * 255')
    assert project.run().ret == 1
    assert "class 255 overlaps by 0.000" in project.failures()


@pytest.mark.parametrize(("is_dead", "status"), [(True, 1), (False, 0)])
def test_an_output_that_never_varies_is_a_collapse_on_any_set(project, is_dead, status):
    scores = np.linspace(0.1, 0.51, 12).reshape(-1, 1, 1)
    changed = np.zeros_like(scores) if is_dead else scores - 0.02
    passing_through(project, scores, 'task = "classification"', changed)
    assert project.run().ret == status

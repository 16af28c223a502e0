"""Entries of results.json for the report's tests."""

from regression.cli import main
from regression.report import store
from regression.report.past import Past


def stage(backend, **more):
    return {"backend": backend, "status": "ran", "emulated": False, "samples": 16, "seconds": 0.1} | {
        "counters": {},
        **more,
    }


def comparison(reference, actual, snr_db=None, passed=True, **more):
    return {
        "reference": reference,
        "actual": actual,
        "output": "y",
        "passed": passed,
        "mismatches": 0 if passed else 3,
        "snr_db": snr_db,
        "exact": passed and snr_db is None,
        **more,
    }


def layer(index):
    return {
        "node": f"conv{index}",
        "tensor": f"conv{index}_out",
        "op": "Conv",
        "on_device": True,
        "macs": 1000 * (index + 1),
        "output_bytes": 512,
        "weight_bytes": 300 * index,
        "snr_db": 45.0 - index / 2,
        "isolated_snr_db": 46.0 - index % 3,
        "saturation": 0.0,
        "instructions": 3000.0 * (index + 1),
    }


def passing(case="kws", snr_db=31.5, instructions=9_200_000, layers=4, **more):
    counters = {"instructions_per_sample": instructions, "ram_bytes": 24576, "flash_bytes": 50000}
    return {
        "case": case,
        "platform": "int8",
        "device": "unicorn://cortex-m4",
        "outcome": "passed",
        "cpu_nodes": [],
        "device_mac_share": 1.0,
        "stages": {
            "float": stage("runtime"),
            "fixed": stage("reference", accuracy=0.95),
            "csim": stage("csim"),
            "hardware": stage("unicorn", emulated=True, samples=2, counters=counters),
        },
        "comparisons": [
            comparison("golden", "float", 130.0),
            comparison("float", "fixed", snr_db),
            comparison("fixed", "csim"),
            comparison("csim", "hardware"),
        ],
        "divergences": [],
        "layers": [layer(index) for index in range(layers)],
        "memory": {"workspace_bytes": 16000},
        "versions": {"tvm": "0.27.0"},
        "command": f"pytest cases/{case}",
        **more,
    }


def failing(case="vww", divergence=None, **more):
    entry = passing(case, outcome="failed", failures=["hardware differs from csim in 3 of 20 elements"])
    entry["comparisons"][3] = comparison("csim", "hardware", 41.2, passed=False)
    entry["divergences"] = [
        {
            "stage": "hardware",
            "node": "conv2",
            "tensor": "conv2_out",
            "cause": "ties rounded to even",
            "heat_map": [[0, 1, 0], [2, 0, 0]],
            "heat_map_axes": ["height", "width"],
            **(divergence or {}),
        }
    ]
    return entry | more


def nights(folder, *runs, first=1, options=()):
    """Merge each list of entries into the report in `folder`, as CI run 1, 2 ... with a history."""
    for number, entries in enumerate(runs, first):
        night = store.assemble(entries) | {"number": str(number), "commit": (str(number) * 40)[:40]}
        store.save_json(folder / "night/results.json", night)
        places = ["--out", str(folder), "--history", str(folder / "history")]
        assert main(["report", "merge", str(folder / "night"), *places, *options]) == 0
    return store.read(folder)


def write_report(folder, entries, *, baseline=None, templates=None):
    results = store.assemble(entries)
    if baseline:
        Past(store.read_baseline(baseline)).annotate(results)
    store.save(folder, results, templates)
    return results

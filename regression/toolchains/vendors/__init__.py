"""The vendors' toolchains that are platforms by name. Each is a file in `adapters`, with a list in `pins`."""

from __future__ import annotations

from regression.core.errors import SettingsError, StageSkippedError
from regression.model import Model
from regression.model.contract import Backend, Toolchain
from regression.toolchains import adapter
from regression.toolchains.adapter import sdk
from regression.toolchains.adapter.sdk import AdapterSettings, Sdk
from regression.toolchains.steps.calibration import require_calibration
from regression.toolchains.vendors import environments
from regression.toolchains.vendors.package import VendorPackage


class Vendor(VendorPackage):
    """A package as a toolchain and a backend."""

    @property
    def quantises(self) -> bool:
        return self.takes[0].startswith("float")

    @property
    def toolchain(self) -> Toolchain:
        applies = ("options", "python", "version", *(adapter.QUANTISER_KEYS if self.quantises else ()))
        return Toolchain(adapter.builder(self.sdk), self.targets, (self.takes[0].split()[1],), applies)

    @property
    def backend(self) -> Backend:
        stages = ("fixed", "csim") if self.quantises else ("csim",)
        return Backend(
            adapter.runner(self.sdk),
            stages,
            free_layers=self.free_layers,
            settings=AdapterSettings,
            applies=(),
        )

    def sdk(self, model: Model) -> Sdk:
        chip = model.chip
        if chip.toolchain != self.name:
            platform = "-".join([self.name, *self.targets[:1]])
            raise SettingsError(f'{self.name} is chosen as a platform: write platforms = ["{platform}"].')
        sdk.require_kind(model, self.takes)
        env: dict[str, str | None] = {}
        release = self.at(chip.version)
        if chip.python:
            python = sdk.interpreter(model, chip.python)
        elif environments.is_installed(release):
            python, env = [str(environments.python(release))], environments.variables(release)
        else:
            raise StageSkippedError(f"{self.name} is not installed. Run: {release.install_command}")
        if not model.description.quantized:
            require_calibration(model)
        limits = sdk.limits(model, self.name)
        return Sdk(self.name, sdk.in_cache(self.file), python, chip.target, sdk.options(model), limits, env)


_FLOAT, _ANY_ONNX, _QUANTISED = ("float onnx",), ("float onnx", "quantised onnx"), ("quantised tflite",)

TFLITE_MICRO = Vendor(
    "tflite-micro", _QUANTISED, "Apache-2.0", "80 MB", ("3.11", "3.12", "3.13"), free_layers=True
)
TOSA = Vendor("tosa", _QUANTISED, "Apache-2.0", "420 MB", ("3.11", "3.12"))
XMOS = Vendor("xmos", _QUANTISED, "proprietary", "350 MB", ("3.11", "3.12"))
TPU_MLIR = Vendor(
    "tpu-mlir",
    _FLOAT,
    "BSD-2-Clause",
    "3.5 GB",
    ("3.10",),
    (
        "bm1684x",
        "bm1684",
        "bm1688",
        "bm1690",
        "cv186x",
        "cv183x",
        "cv182x",
        "cv181x",
        "cv180x",
        "cv184x",
        "bm1690e",
        "bm1684x2",
        "sg2380",
        "sgtpuv8",
    ),
)
NNCASE = Vendor(
    "nncase", _FLOAT, "Apache-2.0", "350 MB", ("3.11", "3.12", "3.13"), ("k230",), ("dotnet-runtime=7",)
)
RKNN = Vendor(
    "rknn",
    _ANY_ONNX,
    "none stated, so ask Rockchip",
    "2.3 GB",
    ("3.10",),
    (
        "rk3588",
        "rk3576",
        "rk3568",
        "rk3566",
        "rk3562",
        "rv1126b",
        "rv1106",
        "rv1106b",
        "rv1103",
        "rv1103b",
        "rk2118",
    ),
)
QNN = Vendor(
    "qnn",
    _ANY_ONNX,
    "MIT, and Qualcomm's AI Stack License",
    "430 MB",
    ("3.11", "3.12", "3.13"),
    ("htp-v75", "htp-v68", "htp-v69", "htp-v73", "htp-v79", "htp-v81"),
)
# The usual build of torch for Linux needs several gigabytes of CUDA libraries, and the CPU's needs none.
EXECUTORCH = Vendor(
    "executorch",
    ("float pt2",),
    "BSD-3-Clause",
    "1.3 GB with a CPU build of torch",
    ("3.11", "3.12"),
    ("xnnpack", "tosa"),
    resolved=("torch",),
)

VENDORS = {
    vendor.name: vendor for vendor in (TPU_MLIR, NNCASE, RKNN, QNN, EXECUTORCH, TOSA, XMOS, TFLITE_MICRO)
}

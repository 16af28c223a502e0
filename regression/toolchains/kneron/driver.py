"""A Kneron dongle, through `kp` from Kneron PLUS 2 or 3.

`remote.py` sends this file to where the dongle is, so it keeps to Python 3.8 and imports nothing of ours.
"""

from __future__ import annotations

import contextlib
import math
import time
from collections.abc import Iterator
from typing import Any

_CHIPS = {0x100: "520", 0x530: "530", 0x630: "630", 0x200: "720", 0x720: "720", 0x732: "730"}
_SETUP_MILLISECONDS = 60_000
_REBOOT_SECONDS = 3
# A dongle that boots from flash reboots at each load after the first, and no scan finds it meanwhile.
_ABSENT_SECONDS = 5
_KINDS = {
    **dict.fromkeys((-7, 103), TimeoutError),
    **dict.fromkeys((-3, -4, -5, 10, 47), FileNotFoundError),
    **dict.fromkeys((-1, -6, -8, -9, -10, 11, 13, 14, 16, 17, 28, 30, 31, 32), ConnectionError),
}
_ADVICE = {
    -3: "Give this user access to USB vendor 0x3231 with a udev rule.",
    -6: "Another program holds the dongle.",
    21: "The NEF is damaged or was compiled for another chip.",
    24: "A dongle that boots over USB needs `firmware`.",
    40: "A dongle that booted over USB takes one NEF for each boot. Set `firmware`, to boot it anew.",
    131: "The model has CPU nodes, which this firmware cannot run.",
    136: "The firmware is older than the toolchain that compiled the NEF.",
}


def _axes(holder: Any) -> list[int]:
    """For each axis of the NPU's shape, the ONNX axis that it holds. Only PLUS 3 says.

    Kneron does not say which way its permutation is read, so the way that fits the shapes is taken.
    """
    stated = [int(axis) for axis in getattr(holder, "axis_permutation_onnx_to_npu", ())]
    npu = list(holder.shape_npu)
    if sorted(stated) != list(range(len(npu))):
        return []
    padded = [*holder.shape_onnx, *[1] * len(npu)]
    inverse = sorted(range(len(npu)), key=stated.__getitem__)
    return next((axes for axes in (stated, inverse) if [padded[axis] for axis in axes] == npu), [])


def _describe(node: Any, chip: str) -> dict[str, Any]:
    """A tensor descriptor, with the keys of an ioinfo.json."""
    info = getattr(node, "tensor_shape_info", None)
    if info is not None and chip == "730":
        shapes = {"shape": info.v2.shape, "stride_npu": info.v2.stride_npu}
    else:
        holder = node if info is None else info.v1
        shapes = {"shape": holder.shape_npu, "onnx_shape": holder.shape_onnx}
        shapes["axes"] = _axes(holder)
    parameters = getattr(node.quantization_parameters, "v1", node.quantization_parameters)
    points = parameters.quantized_fixed_point_descriptor_list
    channels, axes = int(getattr(parameters, "quantized_axis", 1)), shapes.get("axes")
    return {
        "name": str(node.name),
        "data_format": node.data_layout.name.split("DATA_LAYOUT_")[-1],
        "ch_dim": axes[channels] if axes and axes != sorted(axes) else channels,
        "radix": [int(each.radix) for each in points],
        "scale": [float(getattr(each.scale, "value", each.scale)) for each in points],
        **{key: [int(size) for size in sizes] for key, sizes in shapes.items() if len(sizes)},
    }


class KneronDriver:
    def __init__(self, port: int | None = None) -> None:
        try:
            import kp
        except ImportError as error:
            raise ImportError(
                f"kp cannot be imported ({error}). Install the KneronPLUS wheel from Kneron's SDK. For a "
                "dongle elsewhere, set REGRESSION_HOST."
            ) from None
        self._kp, self._port = kp, port
        self._group: Any = None
        self._sent = 0
        self.identity = f"kneron-{port}"

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except self._kp.ApiKPException as error:
            code = error.api_return_code
            message = f"{error.function_name} failed with {code.name}. {_ADVICE.get(code.value, '')}"
            raise _KINDS.get(code.value, RuntimeError)(message.strip()) from None

    def scan(self) -> dict[int, str]:
        """Each dongle's chip, by USB port id."""
        with self._explained():
            found = self._kp.core.scan_devices().device_descriptor_list
        products = {
            int(each.usb_port_id): int(getattr(each.product_id, "value", each.product_id)) for each in found
        }
        return {port: _CHIPS.get(product, f"product {product:#x}") for port, product in products.items()}

    def find(self, patient: bool = True) -> str:
        """Settle which dongle is meant, and return its chip."""
        found, deadline = self.scan(), time.monotonic() + (_ABSENT_SECONDS if patient else 0)
        while not (found if self._port is None else self._port in found) and time.monotonic() < deadline:
            time.sleep(0.25)
            found = self.scan()
        if self._port is None and len(found) > 1:
            raise ValueError(f"several dongles are plugged in. Name one of the ports {sorted(found)}.")
        port = next(iter(found), None) if self._port is None else self._port
        if port not in found:
            raise FileNotFoundError(f"the dongle is not plugged in. USB ports with one: {sorted(found)}.")
        self._port, self._chip, self.identity = port, found[port], f"kneron-{port}"
        return self._chip

    def connect(self, firmware: list[str]) -> None:
        core = self._kp.core
        with self._explained():
            self._group = core.connect_devices(usb_port_ids=[self._port])
            core.set_timeout(device_group=self._group, milliseconds=_SETUP_MILLISECONDS)
            if firmware:
                scpu, ncpu = [*firmware, ""][:2]
                core.load_firmware_from_file(device_group=self._group, scpu_fw_path=scpu, ncpu_fw_path=ncpu)

    def load(self, path: str, model_id: int | None, seconds: float | None) -> dict[str, Any]:
        """Load a NEF, choose one of its models, and return that model's ioinfo."""
        core = self._kp.core
        with self._explained():
            nef = core.load_model_from_file(device_group=self._group, file_path=path)
            # Zero waits for ever.
            core.set_timeout(device_group=self._group, milliseconds=math.ceil((seconds or 0) * 1000))
            if self._chip == "730" and hasattr(core, "set_npu_timeout"):
                core.set_npu_timeout(device_group=self._group, seconds=math.ceil(seconds or 0))
        chosen = [each for each in nef.models if model_id in (None, each.id)]
        if len(chosen) != 1:
            ids = [int(each.id) for each in nef.models]
            raise ValueError(f"the NEF holds the models {ids}. Set `model_id` to one of them.")
        self._model = chosen[0]
        self._outputs = [_describe(each, self._chip) for each in self._model.output_nodes]
        if any(each["data_format"] == "RAW_FLOAT" for each in self._outputs):
            raise ValueError(
                "the NEF has a RAW_FLOAT output, which Kneron PLUS cannot retrieve. Compile the model with "
                "integer outputs, for example without a final CPU node."
            )
        inputs = [_describe(each, self._chip) for each in self._model.input_nodes]
        return {"input": inputs, "output": self._outputs}

    def infer(self, inputs: list[bytes]) -> list[bytes]:
        """Inputs in DRAM order give outputs in sequential order, as int32 codes."""
        kp = self._kp
        self._sent += 1
        request = kp.GenericDataInferenceDescriptor(
            inference_number=self._sent,
            model_id=self._model.id,
            input_node_data_list=[kp.GenericInputNodeData(buffer=each) for each in inputs],
        )
        with self._explained():
            kp.inference.generic_data_inference_send(
                device_group=self._group, generic_inference_input_descriptor=request
            )
            result = kp.inference.generic_data_inference_receive(device_group=self._group)
            header = result.header
            if header.inference_number != self._sent:
                raise ConnectionError(f"inference {self._sent} was answered with {header.inference_number}.")
            if header.num_output_node != len(self._outputs):
                raise RuntimeError(f"{header.num_output_node} outputs came back, not {len(self._outputs)}.")
            return [self._retrieve(index, result) for index in range(len(self._outputs))]

    def _retrieve(self, index: int, result: Any) -> bytes:
        api = self._kp.inference
        # DEFAULT is the ONNX order on the 730, but rows before channels on the 520.
        order = getattr(
            self._kp.ChannelOrdering, "KP_CHANNEL_ORDERING_" + ("DEFAULT" if self._chip == "730" else "CHW")
        )
        node = api.generic_inference_retrieve_fixed_node(
            node_idx=index, generic_raw_result=result, channels_ordering=order
        )
        return bytes(node.ndarray.astype("<i4").tobytes())

    def reboot(self) -> None:
        with self._explained():
            mode = self._kp.ResetMode.KP_RESET_REBOOT
            self._kp.core.reset_device(device_group=self._group, reset_mode=mode, sleep_secs=_REBOOT_SECONDS)
        self._group = None
        self.find()

    def close(self) -> None:
        if self._group is not None:
            with self._explained():
                self._kp.core.disconnect_devices(device_group=self._group)


DRIVER = KneronDriver

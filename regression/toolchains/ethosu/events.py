"""Names of Ethos-U PMU events. An id is a position in the core driver's enum, not a register code."""

from __future__ import annotations

from collections.abc import Sequence

from regression.core.errors import SettingsError, suggest

_AXI = """RD_TRANS_ACCEPTED RD_TRANS_COMPLETED RD_DATA_BEAT_RECEIVED RD_TRAN_REQ_STALLED WR_TRANS_ACCEPTED
WR_TRANS_COMPLETED_M WR_TRANS_COMPLETED_S WR_DATA_BEAT_WRITTEN WR_TRAN_REQ_STALLED WR_DATA_BEAT_STALLED
ENABLED_CYCLES RD_STALL_LIMIT WR_STALL_LIMIT"""
_SHARED = {"CYCLE": 1, "NPU_IDLE": 2}
_U55_AND_U65 = {
    **_SHARED,
    "CC_STALLED_ON_BLOCKDEP": 3,
    "CC_STALLED_ON_SHRAM_RECONFIG": 4,
    "NPU_ACTIVE": 5,
    "MAC_ACTIVE": 6,
    "MAC_ACTIVE_8BIT": 7,
    "MAC_ACTIVE_16BIT": 8,
    "MAC_DPU_ACTIVE": 9,
    "MAC_STALLED_BY_WD_ACC": 10,
    "MAC_STALLED_BY_WD": 11,
    "MAC_STALLED_BY_ACC": 12,
    "MAC_STALLED_BY_IB": 13,
    "AO_ACTIVE": 17,
    "WD_ACTIVE": 26,
    "WD_STALLED": 27,
    **{f"AXI0_{name}": event for event, name in enumerate(_AXI.split(), 38)},
    **{f"AXI1_{name}": event for event, name in enumerate(_AXI.split(), 60)},
}
_U85 = {**_SHARED, "NPU_ACTIVE": 4, "MAC_ACTIVE": 5}
U85_CAVEAT = (
    "Names follow the U85's core driver since October 2024. From April until then it numbered NPU_ACTIVE 5 "
    "and MAC_ACTIVE 6: with such a firmware, give the events by id."
)


def renumbered(events: Sequence[str | int], accelerator: str) -> bool:
    """Whether an event is named whose id depends on the firmware's age, which no driver reports."""
    named = {_name(event) for event in events if isinstance(event, str)}
    return "u85" in accelerator and bool(named & (_U85.keys() - _SHARED.keys()))


def _name(event: str) -> str:
    return event.upper().removeprefix("ETHOSU_PMU_")


def counter_name(event: str | int) -> str:
    return f"pmu_{_name(str(event)).lower()}"


def ids(events: Sequence[str | int], accelerator: str) -> list[int]:
    known = _U85 if "u85" in accelerator else _U55_AND_U65
    for event in events:
        if isinstance(event, str) and _name(event) not in known:
            raise SettingsError(
                f"pmu: {event!r} is no known event of {accelerator}. "
                f"{suggest(_name(event), known)} Any event can be given by its id."
            )
    return [known[_name(event)] if isinstance(event, str) else event for event in events]

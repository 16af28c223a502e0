"""Device URLs and the frame format."""

import zlib
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from regression.core.errors import SettingsError
from regression.targets import boards
from regression.targets.boards.device import settings_for
from regression.targets.boards.protocol import Decoder, Frame, FrameKind


def test_a_pool_with_options():
    first, second = boards.parse('serial:///dev/my%20port?baud=9600&flags=["-Os","-g"], serial://COM3')
    assert (first.target, second.target, second.url) == ("/dev/my port", "COM3", "serial://COM3")
    table = {"baud": 1, "timeout": 2, "retries": 3, "serial": {"baud": 4}, "ethosu": {"accelerator": "x"}}
    assert settings_for(first, table) == {"baud": 9600, "timeout": 2, "flags": ["-Os", "-g"]}
    assert settings_for(second, table) == {"baud": 4, "timeout": 2}


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("", "not a device URL"),
        ("/dev/ttyACM0", "not a device URL"),
        ("qemo://mps2-an386", "Did you mean 'qemu'"),
        ("unicorn://cortex-m55", "cannot emulate 'cortex-m55'"),
        ("serial://", "names no board"),
        ("serial://COM3?fast", "write options like"),
        ("serial://COM3,unicorn://cortex-m4", "mixes kinds"),
    ],
)
def test_a_bad_url_is_explained(url, message):
    with pytest.raises(SettingsError, match=message):
        boards.parse(url)


def test_which_boards_take_which_files():
    for name, expected in (("m.onnx", [True, False, True]), ("m.tflite", [True, True, False])):
        assert [boards.applies(url, Path(name)) for url in ("qemu://", "ethosu://", "kneron://")] == expected


def test_a_frame_byte_by_byte():
    checksum = zlib.crc32(bytes.fromhex("02 07000000 c0db")).to_bytes(4, "little")
    expected = bytes.fromhex("c0 02 07000000 dbdc dbdd") + checksum + b"\xc0"
    assert Frame(FrameKind.RUN, 7, b"\xc0\xdb").encode() == expected


PAYLOADS = st.lists(st.sampled_from(b"\xc0\xdb\xdc\xdd\x00a"), max_size=20).map(bytes)


@settings(derandomize=True, deadline=None, database=None)
@given(noise=PAYLOADS, payload=PAYLOADS, step=st.integers(1, 9))
def test_a_frame_survives_noise_and_any_cutting(noise, payload, step):
    frame, decoder = Frame(FrameKind.DONE, 0xC0DB, payload), Decoder()
    stream = noise + frame.encode()
    found = [each for at in range(0, len(stream), step) for each in decoder.feed(stream[at : at + step])]
    assert [each for each in found if each.kind != FrameKind.DAMAGED] == [frame]


def test_no_flipped_bit_goes_unnoticed():
    raw = Frame(FrameKind.DONE, 1, b"\xc0\xdb tensor").encode()
    for bit in range(8 * len(raw)):
        spoilt = (int.from_bytes(raw) ^ 1 << bit).to_bytes(len(raw))
        assert all(frame.kind == FrameKind.DAMAGED for frame in Decoder().feed(spoilt))

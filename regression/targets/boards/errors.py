"""Device errors that change what happens next: a retry, a reset, or another board."""

from regression.core.errors import DeviceError


class TransportError(DeviceError):
    """The link lost or damaged data. The work may be tried again."""


class BoardHungError(DeviceError):
    """The board stopped answering during the work. The case fails and the board is reset."""


class BoardBusyError(DeviceError):
    """A run on another machine has the board."""


class BoardDeadError(DeviceError):
    """The board is absent, or silent even after a reset. Cases with the same settings do not try it again."""


class ServerError(BoardDeadError):
    """The server in front of a board is absent or silent. The next case tries it again."""


class ProcessorFaultError(Exception):
    """Raised by a link that sees a fault itself, as an emulator or a debugger can."""

    def __init__(self, cause: str, pc: int, address: int, sp: int) -> None:
        super().__init__(cause, pc, address, sp)
